//! Keyword arguments that several calls have in common.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::arguments::{Argument, flag};
use super::{Failure, Result};

pub(crate) type Keywords<'py> = Bound<'py, PyDict>;

/// A call's `**options`. `None` stands for any option's default.
pub(crate) struct Options<'a, 'py> {
    function: &'static str,
    /// The call's own dictionary. What has been read is removed.
    left: Option<&'a Keywords<'py>>,
}

impl<'a, 'py> Options<'a, 'py> {
    /// Lets `read` take the options that it knows, and refuses any other.
    #[inline]
    pub(crate) fn read<T>(
        function: &'static str,
        given: Option<&'a Keywords<'py>>,
        read: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let result = read(&Self { function, left: given })?;
        match given.and_then(|left| left.iter().next()) {
            None => Ok(result),
            Some((name, _)) => {
                let why = format!("{function}() got an unexpected keyword argument '{name}'");
                Err(PyTypeError::new_err(why).into())
            }
        }
    }

    #[inline]
    pub(crate) fn take<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Argument<'py>, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(left) = self.left.filter(|left| !left.is_empty()) else { return Ok(None) };
        let Some(given) = left.get_item(name)? else { return Ok(None) };
        left.del_item(name)?;
        (!given.is_none()).then(|| read(&given, name)).transpose()
    }

    #[inline]
    pub(crate) fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.take(name, flag)?.unwrap_or(false))
    }

    /// Passes an option, if it is given, to a builder's method.
    pub(crate) fn apply<B, T>(
        &self,
        builder: B,
        name: &str,
        read: impl FnOnce(&Argument<'py>, &str) -> Result<T>,
        set: impl FnOnce(B, T) -> B,
    ) -> Result<B> {
        Ok(match self.take(name, read)? {
            Some(value) => set(builder, value),
            None => builder,
        })
    }

    pub(crate) fn not_both(&self, one: &str, other: &str) -> Failure {
        Failure::invalid(format_args!("{}() takes {one} or {other}, not both", self.function))
    }
}
