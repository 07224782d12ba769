//! The embedded server.

use oxeye::ErrorKind;
use oxeye_server::{Builder, KeyOrder};
use pyo3::prelude::*;

use super::Running;
use crate::bridge::{Close, Face, Operation, Outcome, Owned};
use crate::client::key_order;
use crate::convert::arguments::{Argument, duration, flag, integer, items, pair, path, text};
use crate::convert::{Failure, Keywords, Options, Result, ToPython};

/// A server that speaks Oxia's protocol, on threads of its own in this process. It serves at once,
/// on a free port of 127.0.0.1, and keeps its data in memory unless it has a `data_dir`.
///
/// Options: `data_dir`; `shards`; `namespaces`, each as "NAME" or "NAME:SHARDS"; `key_order`; `bind`,
/// as "host:port"; `notifications_enabled`, `notifications_retention`; `auth_token`; `tls_files`, a
/// pair of certificate and key, and `tls_client_ca_file`; `cache_size` and `request_memory`, in bytes.
#[pyclass(frozen, module = "oxeye")]
pub(crate) struct Server(Owned<Running<oxeye_server::Server>>);

fn configure(options: &Options<'_, '_>) -> Result<Builder> {
    let mut builder = oxeye_server::Server::builder();
    macro_rules! set {
        ($($name:ident: $read:expr,)*) => {$(
            builder = options.apply(builder, stringify!($name), $read, Builder::$name)?;
        )*};
    }
    set! {
        data_dir: path,
        shards: integer,
        namespaces: |it, name| items(it, name, |it| text(it, "a namespace")),
        key_order: key_order([KeyOrder::Hierarchical, KeyOrder::Natural]),
        bind: text,
        notifications_enabled: flag,
        notifications_retention: duration,
        auth_token: text,
        tls_client_ca_file: path,
        cache_size: integer,
        request_memory: integer,
    }
    let paths = |it: &Argument<'_>, name: &str| pair(it, name, path);
    options
        .apply(builder, "tls_files", paths, |builder, (chain, key)| builder.tls_files(chain, key))
}

impl From<oxeye_server::Error> for Failure {
    fn from(error: oxeye_server::Error) -> Self {
        let is_ours = error.kind() == oxeye_server::ErrorKind::InvalidOption;
        Self::new(if is_ours { ErrorKind::InvalidConfig } else { ErrorKind::Server }, error)
    }
}

impl ToPython for Server {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        Bound::new(py, self).map(Bound::into_any)
    }
}

impl Close for Running<oxeye_server::Server> {
    async fn close(&self) -> Result<()> {
        if let Some(server) = self.take() {
            server.shutdown().await;
        }
        Ok(())
    }
}

#[pymethods]
impl Server {
    #[new]
    #[pyo3(signature = (**options))]
    fn new<'py>(py: Python<'py>, options: Option<&Keywords<'py>>) -> PyResult<Bound<'py, Self>> {
        let (builder, face) = (Options::read("Server", options, configure)?, Face::new(py, false)?);
        let starting = face.runtime().servers()?.spawn(builder.start());
        let started = Operation::new(face.runtime(), async move {
            let server = starting.await.map_err(|error| Failure::Panic(error.to_string()))??;
            Ok(Self(face.own(Running::new(server.address(), server))))
        });
        Ok(started.wait(py)?.cast_into()?)
    }

    /// The `host:port` to give a client.
    #[getter]
    fn address(&self) -> &str {
        &self.0.plain().address
    }

    /// The server's metrics, as text for Prometheus.
    fn metrics(&self) -> Result<String> {
        self.0.with(|it| it.with(|server| server.metrics().to_string()))
    }

    /// Stops the server, and returns once its port and data directory are free.
    fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }

    fn __enter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    #[pyo3(signature = (*_details))]
    fn __exit__<'py>(&self, _details: &Argument<'py>) -> Outcome<'py> {
        self.0.close(_details.py())
    }

    fn __repr__(&self) -> String {
        self.0.repr("Server", Running::describe)
    }
}
