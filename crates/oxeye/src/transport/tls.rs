//! TLS, with rustls.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustls::client::WebPkiServerVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use super::trust::Verifier;
use super::{Address, Io, failure, file};
use crate::runtime::lock;
use crate::types::{Error, ErrorReason, Result, impl_debug};

/// TLS settings. By default the server is verified against the system's roots, by its host name.
///
/// Files are read again for each new connection, so they can be replaced under a running client.
/// While one is missing or half written, or a certificate does not match its key, the content that
/// last worked stays in use. A file may have up to 4 MiB.
///
/// ```
/// let tls = oxeye::Tls::new().ca_file("ca.pem").identity_files("client.pem", "client.key");
/// let builder = oxeye::Client::builder("oxia.example:6648").tls(tls);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Tls {
    authorities: Vec<Pem>,
    /// A certificate chain and its key.
    identity: Option<[Pem; 2]>,
    server_name: Option<String>,
}

#[derive(Clone)]
enum Pem {
    Text(String),
    File(PathBuf),
}

impl Tls {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts the certificates in `pem` instead of the system's roots. It may be called again to
    /// trust more. A server may also present one of them itself, as with a self-signed certificate.
    pub fn ca(mut self, pem: impl AsRef<[u8]>) -> Self {
        self.authorities.push(Pem::text(pem));
        self
    }

    /// Like [`ca`](Self::ca), from a file that may change.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.authorities.push(Pem::File(path.into()));
        self
    }

    /// Presents a client certificate: its chain and its private key, both in PEM.
    pub fn identity(mut self, certificates: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        self.identity = Some([Pem::text(certificates), Pem::text(key)]);
        self
    }

    /// Like [`identity`](Self::identity), from files that may change.
    pub fn identity_files(
        mut self,
        certificates: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.identity = Some([Pem::File(certificates.into()), Pem::File(key.into())]);
        self
    }

    /// Expects this name in every server's certificate, instead of its host.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.server_name = Some(name.into());
        self
    }

    /// The authorities, and the identity.
    fn parts(&self) -> [&[Pem]; 2] {
        [&self.authorities, self.identity.as_slice().as_flattened()]
    }
}

impl_debug!(Tls, it => server_name: it.server_name);

impl Pem {
    fn text(pem: impl AsRef<[u8]>) -> Self {
        Self::Text(file::without_bom(&String::from_utf8_lossy(pem.as_ref())).into())
    }

    /// Its content now. `last` is what it was before, which a pipe or a missing file stays at.
    fn read(&self, last: Option<&String>) -> Result<String> {
        match (self, last) {
            (Self::Text(text), _) => Ok(text.clone()),
            (Self::File(path), Some(last)) if !path.is_file() => Ok(last.clone()),
            (Self::File(path), _) => file::read(path).map_err(|why| {
                Error::config(format_args!("cannot read {}: {why}", path.display()))
            }),
        }
    }
}

/// Checked settings, ready for handshakes.
pub(super) struct Handshaker {
    tls: Arc<Tls>,
    loaded: Arc<Mutex<Loaded>>,
    server_name: Option<ServerName<'static>>,
}

/// The texts that last worked, and what was made of them.
struct Loaded {
    /// Those of the two [parts](Tls::parts).
    texts: [Vec<String>; 2],
    connector: TlsConnector,
}

impl Handshaker {
    pub(super) fn new(tls: &Tls) -> Result<Self> {
        let texts = [read_all(tls.parts()[0], &[])?, read_all(tls.parts()[1], &[])?];
        Ok(Self {
            tls: Arc::new(tls.clone()),
            loaded: Arc::new(Mutex::new(Loaded { connector: connector(&texts)?, texts })),
            server_name: tls.server_name.as_deref().map(server_name).transpose()?,
        })
    }

    pub(super) async fn secure(&self, io: Box<dyn Io>, address: &Address) -> Result<Box<dyn Io>> {
        let host = address.name.rsplit_once(':').map_or("", |(host, _)| host);
        let name = self.server_name.clone().map_or_else(|| server_name(host), Ok)?;
        let stream = self.current().await?.connect(name, io).await;
        Ok(Box::new(stream.map_err(failed_handshake)?))
    }

    async fn current(&self) -> Result<TlsConnector> {
        if !self.tls.parts().into_iter().flatten().any(|pem| matches!(pem, Pem::File(_))) {
            return Ok(lock(&self.loaded).connector.clone());
        }
        let (tls, loaded) = (self.tls.clone(), self.loaded.clone());
        let refresh = move || {
            let mut loaded = lock(&loaded);
            // The two parts change apart, so that a broken one does not hold up the other.
            let outcomes = [0, 1].map(|part| loaded.refresh(&tls, part));
            (loaded.connector.clone(), outcomes)
        };
        let (connector, outcomes) =
            tokio::task::spawn_blocking(refresh).await.map_err(Error::unavailable)?;
        for error in outcomes.into_iter().filter_map(Result::err) {
            tracing::warn!(%error, "a TLS file has changed; its last good content stays in use");
        }
        Ok(connector)
    }
}

impl Loaded {
    /// Reads one of the two parts again.
    fn refresh(&mut self, tls: &Tls, part: usize) -> Result<()> {
        let mut texts = self.texts.clone();
        texts[part] = read_all(tls.parts()[part], &self.texts[part])?;
        if texts != self.texts {
            *self = Self { connector: connector(&texts)?, texts };
        }
        Ok(())
    }
}

fn read_all(sources: &[Pem], last: &[String]) -> Result<Vec<String>> {
    sources.iter().enumerate().map(|(index, pem)| pem.read(last.get(index))).collect()
}

/// `identity` is a chain and its key, or empty.
fn connector([authorities, identity]: &[Vec<String>; 2]) -> Result<TlsConnector> {
    let (mut roots, mut given) = (RootCertStore::empty(), Vec::new());
    for pem in authorities {
        given.extend(certificates("the CA", pem)?);
    }
    for certificate in &given {
        roots.add(certificate.clone()).map_err(|error| unusable("the CA", error))?;
    }
    if given.is_empty() {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    if roots.is_empty() {
        return Err(Error::config("the system has no root certificates; give a CA"));
    }
    // An application that installs a provider, for post-quantum key exchange say, gets that one.
    #[allow(deprecated, reason = "ring needs only a C compiler; it lacks post-quantum algorithms")]
    let ring = || Arc::new(rustls::crypto::ring::default_provider());
    let provider = rustls::crypto::CryptoProvider::get_default().map_or_else(ring, Arc::clone);
    let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
    let verifier = Verifier { usual: usual.build().map_err(Error::config)?, given };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(Error::config)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match &identity[..] {
        [chain, key] => {
            // The parser's errors can quote the key, so they are not passed on.
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
                .map_err(|_| unusable("the client key", "it is not an unencrypted key in PEM"))?;
            (builder.with_client_auth_cert(certificates("the client certificate", chain)?, key))
                .map_err(|error| unusable("the client certificate with its key", error))?
        }
        _ => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}

fn certificates(what: &str, pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    // The parser passes over a first line that is not whole.
    let last = pem.trim_end().lines().next_back().unwrap_or_default();
    let is_cut = !last.is_empty() && "-----BEGIN ".starts_with(last);
    match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(unusable(what, "it holds no certificate in PEM")),
        Ok(_) if is_cut => Err(unusable(what, "it is cut short")),
        found => found.map_err(|error| unusable(what, error)),
    }
}

fn server_name(name: &str) -> Result<ServerName<'static>> {
    ServerName::try_from(name.trim_matches(['[', ']']).to_owned())
        .map_err(|_| Error::config(format_args!("{name:?} is not a TLS server name")))
}

fn unusable(what: &str, why: impl fmt::Display) -> Error {
    Error::config(format_args!("cannot use {what}: {why}"))
}

fn failed_handshake(error: std::io::Error) -> Error {
    use rustls::CertificateError as Objection;
    let reason = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::AlertReceived(_)) => ErrorReason::ClientCertificate,
        Some(rustls::Error::InvalidCertificate(objection)) => match objection {
            Objection::NotValidForName | Objection::NotValidForNameContext { .. } => {
                ErrorReason::CertificateName
            }
            Objection::Expired
            | Objection::ExpiredContext { .. }
            | Objection::NotValidYet
            | Objection::NotValidYetContext { .. } => ErrorReason::CertificateDates,
            _ => ErrorReason::CertificateUntrusted,
        },
        _ => ErrorReason::NotTls,
    };
    failure::from_io("the TLS handshake failed", &error).with_reason(reason)
}
