//! TLS, client certificates and tokens.

use std::sync::Arc;

use oxeye_proto::messages::Empty;
use oxeye_proto::method::Method;
use oxeye_server::{Builder, ErrorKind, Server};
use rcgen::{CertifiedKey, KeyPair, generate_simple_self_signed};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::Code;

use crate::support::*;
use crate::wire::Wire;

type Identity = CertifiedKey<KeyPair>;

fn identity() -> Identity {
    generate_simple_self_signed(["localhost".to_owned()]).unwrap()
}

fn serving(identity: &Identity) -> Builder {
    Server::builder().tls(identity.cert.pem(), identity.signing_key.serialize_pem())
}

async fn is_served(server: &Server, trusted: &Identity, own: Option<&Identity>) -> bool {
    let mut roots = RootCertStore::empty();
    roots.add(trusted.cert.der().clone()).unwrap();
    #[allow(deprecated, reason = "there is only one provider to pick")]
    let config = ClientConfig::builder().with_root_certificates(roots);
    let mut config = match own {
        None => config.with_no_client_auth(),
        Some(own) => {
            let key = PrivateKeyDer::try_from(own.signing_key.serialize_der()).unwrap();
            config.with_client_auth_cert(vec![own.cert.der().clone()], key).unwrap()
        }
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    let socket = TcpStream::connect(server.address()).await.unwrap();
    let connecting =
        TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), socket);
    let Ok(stream) = connecting.await else { return false };
    assert_eq!(stream.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
    async { Wire::over(stream).await?.write(&puts([])).await }.await.is_ok()
}

#[tokio::test]
async fn with_tls_nothing_is_served_in_the_clear() {
    let own = identity();
    let server = serving(&own).start().await.unwrap();
    assert!(is_served(&server, &own, None).await);
    assert!(async { Wire::dial(&server.address()).await?.write(&puts([])).await }.await.is_err());
}

#[tokio::test]
async fn with_a_client_ca_only_its_certificates_get_in() {
    let (own, client) = (identity(), identity());
    let server = serving(&own).tls_client_ca(client.cert.pem()).start().await.unwrap();
    assert!(is_served(&server, &own, Some(&client)).await);
    assert!(!is_served(&server, &own, Some(&identity())).await);
    assert!(!is_served(&server, &own, None).await);
}

#[tokio::test]
async fn pem_as_windows_saves_it_is_understood() {
    let own = identity();
    let saved = |pem: String| format!("\u{feff}{}\r\n", pem.replace('\n', "\r\n"));
    let builder =
        Server::builder().tls(saved(own.cert.pem()), saved(own.signing_key.serialize_pem()));
    assert!(is_served(&builder.start().await.unwrap(), &own, None).await);
}

#[tokio::test]
async fn unusable_pem_is_named() {
    let own = identity();
    let (certificate, key) = (own.cert.pem(), own.signing_key.serialize_pem());
    for (builder, cause) in [
        (Server::builder().tls(&key, &key), "TLS certificate: expected a certificate in PEM"),
        (Server::builder().tls(&certificate, &certificate), "TLS key: expected an unencrypted"),
        (Server::builder().tls(identity().cert.pem(), &key), "TLS certificate and key: "),
        (serving(&own).tls_client_ca(""), "TLS client CA: expected a certificate in PEM"),
        (Server::builder().tls_client_ca(&certificate), "needs a certificate and key of its own"),
    ] {
        let error = builder.start().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidOption && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[tokio::test]
async fn every_method_needs_the_token() {
    let builder = Server::builder().auth_token("secret");
    assert!(!format!("{builder:?}").contains("secret"));
    let (_server, wire) = start(builder).await;
    let code = async |method, header: Option<&str>| {
        let headers: Vec<_> = header.map(|value| ("authorization", value)).into_iter().collect();
        let mut call = wire.open(method, &headers).await.unwrap();
        call.send(&Empty {});
        call.next::<Empty>().await.err().map(|status| status.code())
    };
    for &method in Method::ALL.iter().rev() {
        for header in [None, Some("secret"), Some("Bearer secre"), Some("Bearer secret2")] {
            assert_eq!(code(method, header).await, Some(Code::Unauthenticated), "{method:?}");
        }
    }
    for header in ["Bearer secret", "bearer secret"] {
        assert_eq!(code(Method::HealthCheck, Some(header)).await, None);
    }
}

#[tokio::test]
async fn new_connections_use_replaced_files_but_never_half_written_ones() {
    let directory = tempfile::tempdir().unwrap();
    let paths = ["cert.pem", "key.pem", "ca.pem"].map(|name| directory.path().join(name));
    let install = |own: &Identity, client: &Identity, parts: usize| {
        let texts = [own.cert.pem(), own.signing_key.serialize_pem(), client.cert.pem()];
        for (path, text) in paths.iter().zip(texts) {
            std::fs::write(path, &text[..text.len() / parts]).unwrap();
        }
    };
    // The clock stands still while a file is being read.
    let skip_five_seconds = async || {
        tokio::time::pause();
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        tokio::time::resume();
    };
    let [old, old_client, new, new_client] = [(); 4].map(|()| identity());
    install(&old, &old_client, 1);
    let builder = Server::builder().tls_files(&paths[0], &paths[1]).tls_client_ca_file(&paths[2]);
    let server = builder.start().await.unwrap();
    install(&new, &new_client, 2);
    skip_five_seconds().await;
    assert!(is_served(&server, &old, Some(&old_client)).await);
    install(&new, &new_client, 1);
    skip_five_seconds().await;
    assert!(is_served(&server, &new, Some(&new_client)).await);
    assert!(!is_served(&server, &new, Some(&old_client)).await);
}
