//! The options that say how to reach a server.

use crate::security::certify;
use crate::support::*;

#[tokio::test]
async fn an_address_works_as_it_is_pasted() {
    let (server, shell) = stage(1).await;
    let address = server.address();
    let port = address.rsplit_once(':').unwrap().1;
    shell.ok(&format!("put /a 1 -a dns:///{address} --connect-timeout 20s")).await;
    for form in [format!("oxia://{address}/default"), format!(":{port}")] {
        assert_eq!(shell.ok(&format!("get /a -n default -a {form}")).await, "1\n");
    }
    let pulsar = format!("-a oxia://{address},{address}/broker");
    shell.run(&format!("get /a {pulsar}")).await.failed(1, "\"broker\"");
    for command in ["get /a", "doctor"] {
        let contradicted = shell.run(&format!("{command} {pulsar} -n default")).await;
        contradicted.failed(2, "names the namespace \"broker\"");
    }
    let report = shell.run(&format!("doctor {pulsar}")).await.text();
    assert_eq!(report.matches("there is no namespace \"broker\"").count(), 2, "{report}");
}

#[tokio::test]
async fn a_watch_picks_up_new_certificates_from_their_files() {
    let mut shell = Shell::without_server();
    let serve = "serve --tls-cert server.pem --tls-key server.key --tls-ca client.pem";
    let certify_both = |shell: &Shell| ["server", "client"].map(|name| certify(shell, name));
    certify_both(&shell);
    let mut server = shell.serve(serve).await;
    let watch = "watch --tls-ca server.pem --tls-cert client.pem --tls-key client.key";
    let mut watch = shell.subscribe(watch).await;
    server.stop(Signal::TERM).await;
    assert_eq!(watch.json().await["type"], "unhealthy");

    certify_both(&shell);
    let mut server = shell.start(&format!("{serve} -p {}", shell.address));
    server.line().await;
    assert_eq!(watch.json().await["type"], "healthy");
}
