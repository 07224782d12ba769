//! The results of a bulk call.

use futures_util::StreamExt;
use oxeye::request::Request;
use pyo3::prelude::*;

use crate::bridge::Outcome;
use crate::bridge::interpreter::package;
use crate::convert::{Result, ToPython};

/// Goes on past a failure, so that the caller learns what became of every item.
pub(super) async fn all<R, T>(client: oxeye::Client, requests: Vec<R>) -> Result<Results<T>>
where
    R: Request<Builder: oxeye::Operation<Output = T>> + Send,
{
    let builders = requests.into_iter().map(|request| client.execute(request));
    Ok(Results(client.bulk(builders).collect().await))
}

pub(super) struct Results<T>(Vec<oxeye::Result<T>>);

impl<T: ToPython> ToPython for Results<T> {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        let mut failures = self.0.iter().enumerate().filter(|(_, result)| result.is_err());
        let Some((first, Err(cause))) = failures.next() else { return self.0.to_python(py) };
        let (failed, all) = (1 + failures.count(), self.0.len());
        let message =
            format!("{failed} of {all} items failed, the first at index {first}: {cause}");
        let (error, results) =
            (package!(py, "BulkError").call1((message,))?, self.0.to_python(py)?);
        error.setattr("__cause__", results.get_item(first)?)?;
        error.setattr("results", results)?;
        Err(PyErr::from_value(error))
    }
}

impl<T: ToPython> ToPython for oxeye::Result<T> {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        self.map_or_else(|error| error.to_python(py), |result| result.to_python(py))
    }
}
