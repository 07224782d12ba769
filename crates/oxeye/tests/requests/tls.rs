//! TLS and client certificates.

use std::sync::{Arc, Mutex};

use oxeye::{Client, ClientBuilder, ErrorKind, Tls};
use oxeye_server::Server;
use oxeye_testkit::internal::RealCluster;
use oxeye_testkit::{Method, Reason, Status, simulate};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::common::{cluster, fails, move_on, value};

struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
type Identity = (String, String);

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self) -> Identity {
        let params = CertificateParams::new(["127.0.0.1".into(), "oxia.test".into()]).unwrap();
        let key = KeyPair::generate().unwrap();
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    fn trusted(&self) -> Tls {
        Tls::new().ca(self.0.pem())
    }

    fn trusted_with(&self, (certificate, key): Identity) -> Tls {
        self.trusted().identity(certificate, key)
    }
}

async fn assert_works(builder: ClientBuilder) {
    let client = builder.connect().await.unwrap();
    for key in ["/a", "/b", "/c", "/d"] {
        client.put(key, "v").ephemeral().await.unwrap();
        assert_eq!(value(&client, key).await, "v");
    }
    assert_eq!(client.list().collect().await.unwrap().len(), 4);
    client.close().await;
}

/// Checks a server at `address` whose certificate is from `ca`, and which wants one from it too.
async fn check_mutual_tls(address: &str, ca: &Authority) {
    let (with, stranger) = (|tls| Client::builder(address).tls(tls), Authority::new("stranger"));
    let good = ca.trusted_with(ca.issue());
    assert_works(with(good.clone())).await;
    assert_works(with(good.clone().server_name("oxia.test"))).await;

    let saved = |pem: String| format!("\u{feff}{}\r\n", pem.replace('\n', "\r\n"));
    let ((certificate, key), bundle) = (ca.issue(), stranger.0.pem() + &ca.0.pem());
    assert_works(with(Tls::new().ca(saved(bundle)).identity(saved(certificate), saved(key)))).await;

    for (tls, cause) in [
        (stranger.trusted_with(ca.issue()), "UnknownIssuer"),
        (good.server_name("wrong.test"), "not valid for name \"wrong.test\""),
    ] {
        assert_eq!(
            fails(with(tls).connect().await, ErrorKind::Tls, cause).address(),
            Some(address)
        );
    }
    // The server's alert can be overtaken by its hanging up, so the kind may be either.
    for tls in [ca.trusted(), ca.trusted_with(stranger.issue())] {
        let error = with(tls).connect().await.unwrap_err();
        assert!(error.to_string().contains("client certificate"), "{error:?}");
    }
    fails(Client::connect(address).await, ErrorKind::Unavailable, "it may want TLS");
}

#[tokio::test]
async fn mutual_tls_works_with_our_server_and_each_refusal_has_its_cause() {
    let ca = Authority::new("ca");
    let (certificate, key) = ca.issue();
    let server = Server::builder().shards(2).tls(certificate, key).tls_client_ca(ca.0.pem());
    let server = server.start().await.unwrap();
    check_mutual_tls(&server.address(), &ca).await;
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn mutual_tls_works_with_real_servers_and_each_refusal_has_its_cause() {
    let cluster = RealCluster::builder();
    let (ca, folder) = (Authority::new("ca"), tempfile::tempdir().unwrap());
    let (certificate, key) = ca.issue();
    let flags =
        [("cert", certificate), ("key", key), ("trusted-ca", ca.0.pem())].map(|(name, pem)| {
            std::fs::write(folder.path().join(name), pem).unwrap();
            format!("--tls-{name}-file={}", folder.path().join(name).display())
        });
    let cluster = cluster.server_args(flags).server_args(["--tls-client-auth"]).behind_tls();
    check_mutual_tls(cluster.start().await.unwrap().address(), &ca).await;
}

#[tokio::test]
async fn tls_needs_no_client_certificate_and_never_falls_back() {
    let ca = Authority::new("ca");
    let (certificate, key) = ca.issue();
    let secure = Server::builder().tls(certificate, key).start().await.unwrap();
    assert_works(Client::builder(secure.address()).tls(ca.trusted())).await;
    // The system's roots do not know this authority, if the system has any.
    let error = Client::connect(format!("tls://{}", secure.address())).await.unwrap_err();
    assert!(["UnknownIssuer", "no root"].iter().any(|why| error.to_string().contains(why)));

    let plain = Server::in_memory().await.unwrap();
    let error = Client::builder(plain.address()).tls(ca.trusted()).connect().await.unwrap_err();
    assert!(error.to_string().contains("TLS handshake failed"), "{error}");
}

#[test]
fn unusable_pem_is_named_without_quoting_a_key() {
    simulate(0, async |network| {
        let ca = Authority::new("ca");
        let (certificate, key) = ca.issue();
        for (tls, cause) in [
            (Tls::new().ca(&key), "the CA: it holds no certificate"),
            (ca.trusted().identity(&key, &key), "client certificate: it holds no certificate"),
            (ca.trusted().identity(&certificate, &key[..80]), "the client key"),
            (ca.trusted().identity(ca.issue().0, &key), "certificate with its key"),
            (ca.trusted().server_name("a b"), "not a TLS server name"),
        ] {
            let builder = crate::support::builder(&network, "oxia.test").tls(tls.clone());
            let error = fails(builder.connect().await, ErrorKind::InvalidConfig, cause);
            assert!(!format!("{error:?} {tls:?}").contains(&key[40..60]));
        }
    });
}

#[test]
fn neither_an_assignment_nor_a_hint_moves_a_tls_client_to_plaintext() {
    simulate(0, async |network| {
        let (mut cluster, builder) = cluster(&network, 1).await;
        let ca = Authority::new("ca");
        let acceptor = acceptor(ca.issue());
        // Each node gets a front that ends TLS. The nodes advertise addresses without `tls://`.
        let handshakes = Arc::new(Mutex::new(Vec::new()));
        let (log, connect) = (handshakes.clone(), network.connector());
        let builder = builder.connector(move |address| {
            let (near, far) = tokio::io::duplex(1 << 16);
            let (accept, node, log) = (acceptor.accept(far), connect(address), log.clone());
            tokio::spawn(async move {
                let accepted = accept.await;
                log.lock().unwrap().push(accepted.is_ok());
                tokio::io::copy_bidirectional(&mut accepted?, &mut node.await?).await
            });
            async { Ok(near) }
        });
        let client = builder.tls(ca.trusted().server_name("oxia.test")).connect().await.unwrap();
        let moved = move_on(&mut cluster, 0);
        client.put("/a", "1").await.unwrap();

        let hint = format!("http://{}", cluster.store_address());
        let refusal = Status::from(Reason::NotLeader).with_leader(hint);
        cluster.node(moved).calls(Method::Read).refuse(refusal);
        assert_eq!(value(&client, "/a").await, "1");
        let handshakes = handshakes.lock().unwrap();
        assert!(handshakes.len() >= 3 && !handshakes.contains(&false), "{handshakes:?}");
    });
}

fn acceptor((certificate, key): Identity) -> tokio_rustls::TlsAcceptor {
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
    #[allow(deprecated, reason = "there is only one provider to pick")]
    let config = rustls::ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key);
    Arc::new(config.unwrap()).into()
}

/// A certificate as `openssl req -x509` makes it: marked as a CA, and with no alternative name
/// unless one is asked for.
fn self_signed(common_name: &str, names: &[&str], last_year: i32) -> Identity {
    let names: Vec<_> = names.iter().map(ToString::to_string).collect();
    let (mut params, key) = (CertificateParams::new(names).unwrap(), KeyPair::generate().unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::OrganizationName, "o".repeat(200));
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    (params.self_signed(&key).unwrap().pem(), key.serialize_pem())
}

#[tokio::test]
async fn a_self_signed_certificate_is_accepted_if_it_is_the_trusted_one_and_fits() {
    let other = self_signed("oxia.test", &[], 4000).0;
    for (common_name, names, last_year, is_trusted, refusal) in [
        ("Oxia.test", &[][..], 4000, true, None),
        ("anything", &["oxia.test"], 4000, true, None),
        ("oxia.test", &[], 4000, false, Some("UnknownIssuer")),
        ("wrong.test", &[], 4000, true, Some("wrong.test")),
        ("oxia.test", &["wrong.test"], 4000, true, Some("not valid for name")),
        ("oxia.test", &[], 2001, true, Some("expired")),
    ] {
        let (certificate, key) = self_signed(common_name, names, last_year);
        let server = Server::builder().tls(&certificate, key).start().await.unwrap();
        let tls = Tls::new().ca(if is_trusted { &certificate } else { &other });
        let builder = Client::builder(server.address()).tls(tls.server_name("oxia.test"));
        match refusal {
            None => assert_works(builder).await,
            Some(cause) => drop(fails(builder.connect().await, ErrorKind::Tls, cause)),
        }
    }
}

#[tokio::test]
async fn new_connections_use_replaced_files_and_ignore_half_written_ones() {
    let (authorities, folder) = (["old", "new"].map(Authority::new), tempfile::tempdir().unwrap());
    let mut servers = Vec::new();
    for ca in &authorities {
        let (certificate, key) = ca.issue();
        let server = Server::builder().tls(certificate, key).tls_client_ca(ca.0.pem());
        servers.push(server.start().await.unwrap());
    }
    let [old, new] = authorities.each_ref().map(|ca| {
        let (certificate, key) = ca.issue();
        [ca.0.pem(), certificate, key]
    });
    let paths = ["ca", "certificate", "key"].map(|name| folder.path().join(name));
    let save = |texts: [&str; 3]| {
        paths.iter().zip(texts).for_each(|(path, text)| std::fs::write(path, text).unwrap())
    };
    let tls = Tls::new().ca_file(&paths[0]).identity_files(&paths[1], &paths[2]);
    let builder = Client::builder("oxia.test").tls(tls);
    fails(builder.clone().connect().await, ErrorKind::InvalidConfig, "cannot read");

    // Each connection is relayed by a task, so that the test can end it and choose the next server.
    let (target, relay) = (Arc::new(Mutex::new(servers[0].address())), Arc::new(Mutex::new(None)));
    let (address, running) = (target.clone(), relay.clone());
    let builder = builder.connector(move |_| {
        let ((near, mut far), address) =
            (tokio::io::duplex(1 << 16), address.lock().unwrap().clone());
        *running.lock().unwrap() = Some(tokio::spawn(async move {
            let mut server = tokio::net::TcpStream::connect(address).await?;
            tokio::io::copy_bidirectional(&mut far, &mut server).await
        }));
        async { Ok(near) }
    });
    save([&old[0], &old[1], &old[2]]);
    let client = builder.connect().await.unwrap();
    let reconnect = async |server: usize| {
        *target.lock().unwrap() = servers[server].address();
        let relay = relay.lock().unwrap().take().unwrap();
        relay.abort();
        let _ = relay.await;
        client.get("/a").await
    };
    let cut_bundle = format!("{}-----BEG", new[0]);
    for texts in [
        [&new[0][..200], &new[1][..200], &new[2][..100]],
        [&cut_bundle, &new[1], &old[2]],
        ["", "", ""],
    ] {
        save(texts);
        reconnect(0).await.unwrap();
    }
    save([&new[0], &new[1], &new[2]]);
    reconnect(1).await.unwrap();
    fails(reconnect(0).await, ErrorKind::Tls, "UnknownIssuer");
}
