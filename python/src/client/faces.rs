//! The ways to make a client.

use pyo3::prelude::*;
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use super::operations::BaseClient;
use super::settings::{addresses, configure};
use crate::bridge::{Close, Face, Operation, Outcome, Owned};
use crate::convert::arguments::Argument;
use crate::convert::{Keywords, Options, Result};

/// A client of one namespace, whose calls block. Threads may share it.
///
/// `address` is `host:port`, `tls://host:port` or `oxia://host:port/namespace`, a list of such
/// addresses of one cluster, or `SharedResources`. It connects at once, unless `lazy=True`.
///
/// Options: namespace, identity, lazy, key_order, metrics, tls, token, token_file, authority,
/// leaders, request_timeout, connect_timeout, session_timeout, heartbeat_interval, retry_backoff,
/// keepalive, health_check_interval, connections_per_node, subscription_max_age, liveness_interval,
/// subscription_buffer_bytes, max_batch_operations, max_batch_bytes, max_pending_bytes,
/// read_batches_in_flight, write_batches_in_flight and random_seed.
#[pyclass(frozen, extends = BaseClient, module = "oxeye", weakref)]
pub(crate) struct Client;

#[pymethods]
impl Client {
    #[new]
    #[pyo3(signature = (address, **options))]
    fn new(
        address: &Argument<'_>,
        options: Option<&Keywords<'_>>,
    ) -> Result<PyClassInitializer<Self>> {
        Ok(make(false, address, options)?.add_subclass(Self))
    }

    fn __enter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    #[pyo3(signature = (kind, *_details))]
    fn __exit__<'py>(
        slf: &Bound<'py, Self>,
        kind: &Argument<'py>,
        _details: &Argument<'py>,
    ) -> Outcome<'py> {
        slf.as_super().get().0.leave(slf.py(), kind)
    }
}

/// A client of one namespace, for asyncio. It has the methods and options of `Client`, and is not
/// tied to one event loop.
///
/// It connects in `async with` or when it is awaited. With `lazy=True` it needs neither.
#[pyclass(frozen, extends = BaseClient, module = "oxeye", weakref)]
pub(crate) struct AsyncClient;

#[pymethods]
impl AsyncClient {
    #[new]
    #[pyo3(signature = (address, **options))]
    fn new(
        address: &Argument<'_>,
        options: Option<&Keywords<'_>>,
    ) -> Result<PyClassInitializer<Self>> {
        Ok(make(true, address, options)?.add_subclass(Self))
    }

    fn __await__<'py>(slf: &Bound<'py, Self>) -> Outcome<'py> {
        Self::__aenter__(slf)?.call_method0("__await__")
    }

    fn __aenter__<'py>(slf: &Bound<'py, Self>) -> Outcome<'py> {
        let this = slf.clone().into_any().unbind();
        slf.as_super().get().0.run(slf.py(), |it, face| async move {
            it.connect(&face).await?;
            Ok(this)
        })
    }

    #[pyo3(signature = (kind, *_details))]
    fn __aexit__<'py>(
        slf: &Bound<'py, Self>,
        kind: &Argument<'py>,
        _details: &Argument<'py>,
    ) -> Outcome<'py> {
        slf.as_super().get().0.leave(slf.py(), kind)
    }
}

fn make(
    is_async: bool,
    address: &Argument<'_>,
    options: Option<&Keywords<'_>>,
) -> Result<PyClassInitializer<BaseClient>> {
    let (py, closed) = (address.py(), CancellationToken::new());
    let (address, builder, is_lazy) = match address.cast::<SharedResources>() {
        Ok(shared) => {
            let Shared { address, resources, is_lazy, .. } =
                shared.get().0.with(|it| Ok(it.clone()))?;
            (address, resources.client(), is_lazy)
        }
        Err(_) => {
            let address = addresses(address)?;
            (address.clone(), oxeye::Client::builder(address), false)
        }
    };
    let face = Face::new(py, is_async)?;
    let (builder, lazy) =
        Options::read(["Client", "AsyncClient"][usize::from(is_async)], options, |options| {
            configure(builder, options, &face, &closed)
        })?;
    let connection = face.own(Connection::new(&face, address, builder, closed));
    if !is_async || is_lazy || lazy {
        let it = connection.get()?.clone();
        Operation::new(face.runtime(), async move { it.connect(&face).await }).wait(py)?;
    }
    Ok(BaseClient(connection).into())
}

/// Connections that many clients share, of either face: `Client(shared, identity="a")`.
///
/// It takes the arguments of `Client`. Those of the connections hold for all its clients, and the
/// others are their defaults.
#[pyclass(frozen, module = "oxeye")]
pub(crate) struct SharedResources(Owned<Shared>);

#[derive(Clone)]
struct Shared {
    address: String,
    resources: oxeye::SharedResources,
    is_lazy: bool,
    closed: CancellationToken,
}

impl Close for Shared {
    async fn close(&self) -> Result<()> {
        self.resources.close().await;
        self.closed.cancel();
        Ok(())
    }
}

#[pymethods]
impl SharedResources {
    #[new]
    #[pyo3(signature = (address, **options))]
    fn new(address: &Argument<'_>, options: Option<&Keywords<'_>>) -> Result<Self> {
        let (face, closed) = (Face::new(address.py(), false)?, CancellationToken::new());
        let address = addresses(address)?;
        let (builder, is_lazy) = Options::read("SharedResources", options, |options| {
            configure(oxeye::Client::builder(&address), options, &face, &closed)
        })?;
        let _inside = face.runtime().handle().enter();
        Ok(Self(face.own(Shared { address, resources: builder.share()?, is_lazy, closed })))
    }

    /// Closes every client on these connections, then the connections.
    fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }

    fn __enter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    #[pyo3(signature = (kind, *_details))]
    fn __exit__<'py>(&self, kind: &Argument<'py>, _details: &Argument<'py>) -> Outcome<'py> {
        self.0.leave(kind.py(), kind)
    }

    fn __repr__(&self) -> String {
        self.0.repr("SharedResources", |it| it.address.clone())
    }
}
