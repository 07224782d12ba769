//! Which certificates of servers are accepted.
//!
//! On top of the usual rules, a server may present the very certificate that the user trusts. What
//! `openssl req -x509` makes is such a one. It is marked as a CA and has its name only in its
//! subject, and the usual rules refuse it for both.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};

use crate::types::Result;

/// The object identifier 2.5.4.3, in DER.
const COMMON_NAME: &[u8] = &[0x55, 0x04, 0x03];

#[derive(Debug)]
pub(super) struct Verifier {
    pub(super) usual: Arc<WebPkiServerVerifier>,
    /// The certificates that the user gave as the CA. The system's roots are not among them.
    pub(super) given: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let outcome = self.usual.verify_server_cert(certificate, intermediates, name, ocsp, now);
        let Err(Error::InvalidCertificate(objection)) = &outcome else { return outcome };
        // Both objections are raised only after the dates have been checked.
        // rustls has no variant for the first, and passes on that of its own dependency.
        let is_ca = matches!(objection, CertificateError::Other(other)
            if format!("{:?}", other.0) == "CaUsedAsEndEntity");
        let is_misnamed = matches!(objection, CertificateError::NotValidForNameContext { .. });
        match self.given.contains(certificate) {
            true if is_ca || is_misnamed => check_name(certificate, name),
            false if is_ca => Err(CertificateError::UnknownIssuer.into()),
            _ => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

/// The common name counts only in a certificate that has no alternative names.
fn check_name(
    certificate: &CertificateDer<'_>,
    name: &ServerName<'_>,
) -> Result<ServerCertVerified, Error> {
    let mut outcome = verify_server_name(&ParsedCertificate::try_from(certificate)?, name);
    if let Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext {
        presented,
        ..
    })) = &mut outcome
        && presented.is_empty()
        && let Some(common) = common_name(certificate)
    {
        if common.eq_ignore_ascii_case(&name.to_str()) {
            return Ok(ServerCertVerified::assertion());
        }
        presented.push(format!("CommonName({common:?})"));
    }
    outcome.map(|()| ServerCertVerified::assertion())
}

fn common_name(certificate: &CertificateDer<'_>) -> Option<String> {
    // The version, serial number, algorithm, issuer and dates stand before it.
    let subject = elements(elements(elements(certificate).next()?).next()?).nth(5)?;
    // A subject is a row of sets, whose members each pair an identifier with a text.
    elements(subject).flat_map(elements).find_map(|pair| {
        let mut pair = elements(pair);
        let text = pair.next().filter(|id| *id == COMMON_NAME).and(pair.next())?;
        String::from_utf8(text.to_vec()).ok()
    })
}

/// The contents of the DER elements that stand side by side in `bytes`.
fn elements(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = match bytes {
            [_, length @ ..=0x7f, rest @ ..] | [_, 0x81, length, rest @ ..] => {
                (u16::from(*length), rest)
            }
            [_, 0x82, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]), rest),
            _ => return None,
        };
        let (content, rest) = rest.split_at_checked(length.into())?;
        bytes = rest;
        Some(content)
    })
}
