//! TLS, from PEM text or from files that can be replaced.

use std::fmt::Display;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::{Error, ErrorKind, lock};

/// How often files are read. New contents count once two readings agree.
const READING_PAUSE: Duration = Duration::from_secs(2);
const FILE_BYTES: u64 = 4 << 20;
const CLIENT_CA: &str = "client CA";

pub(crate) enum Source {
    Text(Vec<u8>),
    File(PathBuf),
}

#[derive(Default)]
pub(crate) struct TlsOptions {
    /// The certificate chain and its private key.
    pub(crate) identity: Option<(Source, Source)>,
    pub(crate) client_ca: Option<Source>,
}

/// What the sources held at one time.
#[derive(PartialEq)]
struct Pem {
    chain: Vec<u8>,
    key: Vec<u8>,
    client_ca: Option<Vec<u8>>,
}

/// A running server's TLS.
pub(crate) struct Tls {
    options: TlsOptions,
    current: Mutex<(Pem, TlsAcceptor)>,
}

impl Source {
    fn read(&self, what: &str) -> Result<Vec<u8>, Error> {
        let path = match self {
            Self::Text(text) => return Ok(text.clone()),
            Self::File(path) => path,
        };
        let mut text = Vec::new();
        match std::fs::File::open(path)
            .and_then(|it| it.take(FILE_BYTES + 1).read_to_end(&mut text))
        {
            Ok(length) if length as u64 <= FILE_BYTES => Ok(text),
            Ok(_) => Err(invalid(what, format_args!("{} has over 4 MiB", path.display()))),
            Err(error) => Err(invalid(what, format_args!("{}: {error}", path.display()))),
        }
    }
}

impl TlsOptions {
    pub(crate) fn load(self) -> Result<Option<Arc<Tls>>, Error> {
        if self.identity.is_none() && self.client_ca.is_none() {
            return Ok(None);
        }
        let pem = self.read()?;
        let acceptor = pem.acceptor()?;
        Ok(Some(Arc::new(Tls { options: self, current: Mutex::new((pem, acceptor)) })))
    }

    fn read(&self) -> Result<Pem, Error> {
        let reason = "the server needs a certificate and key of its own as well";
        let (chain, key) = self.identity.as_ref().ok_or_else(|| invalid(CLIENT_CA, reason))?;
        let client_ca = self.client_ca.as_ref().map(|it| it.read(CLIENT_CA)).transpose()?;
        Ok(Pem { chain: chain.read("certificate")?, key: key.read("key")?, client_ca })
    }
}

impl Tls {
    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        lock(&self.current).1.clone()
    }

    pub(crate) async fn follow_files(self: Arc<Self>) {
        let TlsOptions { identity, client_ca } = &self.options;
        if !matches!(
            (identity, client_ca),
            (Some((Source::File(_), _)), _) | (_, Some(Source::File(_)))
        ) {
            return;
        }
        let (mut previous, mut warning) = (None, None);
        loop {
            tokio::time::sleep(READING_PAUSE).await;
            let tls = self.clone();
            let Ok(read) = tokio::task::spawn_blocking(move || tls.options.read()).await else {
                return;
            };
            let outcome = read.and_then(|pem| match previous.take() {
                _ if pem == lock(&self.current).0 => Ok(()),
                Some(earlier) if earlier == pem => {
                    previous = Some(earlier);
                    let acceptor = pem.acceptor()?;
                    *lock(&self.current) = (pem, acceptor);
                    tracing::info!("new connections use the new TLS files");
                    Ok(())
                }
                _ => {
                    previous = Some(pem);
                    Ok(())
                }
            });
            let reason = outcome.err().map(|error| error.to_string());
            if let Some(reason) = reason.as_ref().filter(|_| reason != warning) {
                tracing::warn!("the earlier TLS files stay in use: {reason}");
            }
            warning = reason;
        }
    }
}

impl Pem {
    fn acceptor(&self) -> Result<TlsAcceptor, Error> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = match &self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(pem) => {
                let mut roots = RootCertStore::empty();
                for certificate in certificates(CLIENT_CA, pem)? {
                    roots.add(certificate).map_err(|error| invalid(CLIENT_CA, error))?;
                }
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                verifier.build().map_err(|error| invalid(CLIENT_CA, error))?
            }
        };
        let chain = certificates("certificate", &self.chain)?;
        let key = PrivateKeyDer::from_pem_slice(without_mark(&self.key)).map_err(|error| {
            invalid("key", format_args!("expected an unencrypted private key in PEM: {error}"))
        })?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)
            })
            .map_err(|error| invalid("certificate and key", error))?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Arc::new(config).into())
    }
}

fn certificates(what: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(without_mark(pem)).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(invalid(what, "expected a certificate in PEM")),
        found => found.map_err(|error| invalid(what, error)),
    }
}

/// Some editors begin a file with a byte-order mark.
fn without_mark(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

fn invalid(what: &str, reason: impl Display) -> Error {
    Error::new(ErrorKind::InvalidOption, format!("cannot use the TLS {what}: {reason}"))
}
