//! TLS and tokens.

use std::sync::{Arc, Mutex};

use oxeye::Token;
use pyo3::prelude::*;
use pyo3::types::PyString;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::bridge::interpreter::{call, package};
use crate::bridge::{Operation, Outcome, Runtime, lock};
use crate::convert::arguments::{Argument, callable, pair, path, text, value, wrong_type};
use crate::convert::{Keywords, Options, Result};

/// TLS, for a client's `tls`. By default the system's roots and the host's name are checked.
///
/// `ca_file`, or `ca` as PEM, has the authorities to trust instead. `identity_files`, or `identity`
/// as PEM, is a pair: the client's certificate and its key. `server_name` is the name to expect.
/// Files are read again for each new connection.
#[pyclass(frozen, module = "oxeye")]
pub(crate) struct Tls(oxeye::Tls);

#[pymethods]
impl Tls {
    #[new]
    #[pyo3(signature = (**options))]
    fn new(options: Option<&Keywords<'_>>) -> Result<Self> {
        Options::read("Tls", options, |options| {
            let mut tls = oxeye::Tls::new();
            tls = options.apply(tls, "ca", value, oxeye::Tls::ca)?;
            tls = options.apply(tls, "ca_file", path, oxeye::Tls::ca_file)?;
            tls = options.apply(tls, "server_name", text, oxeye::Tls::server_name)?;
            let texts = options.take("identity", |it, name| pair(it, name, value))?;
            let files = options.take("identity_files", |it, name| pair(it, name, path))?;
            Ok(Self(match (texts, files) {
                (None, None) => tls,
                (Some((certificate, key)), None) => tls.identity(certificate, key),
                (None, Some((certificate, key))) => tls.identity_files(certificate, key),
                _ => return Err(options.not_both("identity", "identity_files")),
            }))
        })
    }

    fn __repr__(&self) -> &str {
        "<oxeye.Tls>"
    }
}

pub(super) fn tls(it: &Argument<'_>, name: &str) -> Result<Option<oxeye::Tls>> {
    match (it.cast::<Tls>(), it.extract::<bool>()) {
        (Ok(tls), _) => Ok(Some(tls.get().0.clone())),
        (_, Ok(is_on)) => Ok(is_on.then(oxeye::Tls::new)),
        _ => Err(wrong_type(it, name, "oxeye.Tls or bool")),
    }
}

/// A provider's thread ends when `closed` is cancelled or the token is dropped.
pub(super) fn token(
    options: &Options<'_, '_>,
    runtime: &'static Runtime,
    closed: &CancellationToken,
) -> Result<Option<Token>> {
    let token = options.take("token", |it, name| {
        if it.is_instance_of::<PyString>() {
            return Ok(Token::fixed(text(it, name)?));
        }
        if !it.is_callable() {
            return Err(wrong_type(it, name, "str or a function that returns one"));
        }
        let (sender, receiver) = mpsc::channel(1);
        let (receiver, closed) = (Arc::new(receiver.into()), closed.clone());
        let requests = TokenRequests { runtime, receiver, closed, current: Arc::default() };
        call(package!(it.py(), "_threads.provide_tokens"), (requests, callable(it, name)?))?;
        Ok(Token::blocking_provider(move || {
            let (request, answer) = oneshot::channel();
            let _ = sender.blocking_send(request);
            answer.blocking_recv().unwrap_or_else(|_| Err("its thread has ended".into()))
        }))
    })?;
    match (token, options.take("token_file", path)?) {
        (Some(_), Some(_)) => Err(options.not_both("token", "token_file")),
        (token, file) => Ok(token.or(file.map(Token::file))),
    }
}

type Request = oneshot::Sender<std::result::Result<String, String>>;

/// The end of a token provider that a Python thread serves.
#[pyclass(frozen, module = "oxeye._native", name = "_TokenRequests")]
pub(crate) struct TokenRequests {
    runtime: &'static Runtime,
    receiver: Arc<tokio::sync::Mutex<mpsc::Receiver<Request>>>,
    closed: CancellationToken,
    current: Arc<Mutex<Option<Request>>>,
}

#[pymethods]
impl TokenRequests {
    /// Waits for a request, and says whether one has come rather than the end.
    fn wait<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        let (receiver, closed) = (self.receiver.clone(), self.closed.clone());
        let current = self.current.clone();
        let next = async move {
            let request = closed.run_until_cancelled(receiver.lock().await.recv()).await.flatten();
            let mut current = lock(&current);
            *current = request;
            Ok(current.is_some())
        };
        Operation::new(self.runtime, next).wait(py)
    }

    fn answer(&self, token: &Argument<'_>) -> Result<()> {
        self.reply(Ok(text(token, "its result")?));
        Ok(())
    }

    fn fail(&self, why: &Bound<'_, PyString>) {
        self.reply(Err(why.to_string_lossy().into()));
    }
}

impl TokenRequests {
    fn reply(&self, answer: std::result::Result<String, String>) {
        if let Some(request) = lock(&self.current).take() {
            let _ = request.send(answer);
        }
    }
}
