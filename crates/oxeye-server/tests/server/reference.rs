//! What clients read of a server's own keys, compared with a real Oxia at `OXIA_BIN`.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use oxeye_proto::internal;
use oxeye_proto::messages::{KeyComparisonType as Comparison, *};
use oxeye_server::Server;

use crate::reads::chunk_sizes;
use crate::support::*;
use crate::wire::Wire;

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A record with each timestamp reduced to whether it is set.
fn described(mut record: GetResponse) -> String {
    if let Some(version) = &mut record.version {
        version.created_timestamp = version.created_timestamp.min(1);
        version.modified_timestamp = version.modified_timestamp.min(1);
    }
    record
        .value
        .take_if(|_| record.key.as_deref().and_then(internal::notification_offset).is_some());
    format!("{record:?}")
}

async fn observe(wire: &Wire) -> Vec<String> {
    let session = wire.create_session(0, 60_000).await.unwrap();
    let records =
        ["a", "a/b", "a/c/d", "a//", "ab/c", "b"].map(|key| indexed(put(key, "v"), "i", key));
    wire.write(&puts(records.into_iter().chain([ephemeral("/e", session)]))).await.unwrap();
    wire.write(&puts([sequential("q", 0)])).await.unwrap_err();
    let mut seen = vec![format!("{:?}", wire.subscribe(0, None).await.batch().await)];
    seen.extend(wire.scan(internal_range("", "")).await.into_iter().map(described));
    for key in wire.list(internal_range("__oxia/", "")).await {
        let found = wire.read(0, vec![get(key, Comparison::Equal)]).await;
        seen.push(
            found.map_or_else(|status| status.code().to_string(), |mut it| described(it.remove(0))),
        );
    }
    let bounds = [
        &b"a"[..],
        b"a\xFF",
        b"a/",
        b"a/\xFF",
        b"a\xFF\xFF/",
        b"\xFF/",
        b"__oxia/idx/i/a",
        b"__oxia/idx/i/a/\xFF",
    ];
    for start in bounds {
        let gets = (1..5).map(|comparison| get(start, comparison.try_into().unwrap())).collect();
        seen.extend(wire.read(0, gets).await.unwrap().into_iter().map(described));
        for end in bounds {
            seen.push(format!(
                "{start:?} {end:?} {:?}",
                wire.list(internal_range(start, end)).await
            ));
        }
    }
    seen.push(format!("{:?}", chunk_sizes(wire).await));
    seen
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn internal_keys_raw_bounds_and_chunks_read_as_on_the_real_server() {
    let binary = std::env::var_os("OXIA_BIN").expect("OXIA_BIN must name Oxia's binary");
    for (order, name) in ORDERS.into_iter().zip(["hierarchical", "natural"]) {
        let directory = tempfile::tempdir().unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new(&binary);
        command.args(["standalone", "-p", &address, "-m", "127.0.0.1:0", "--key-sorting", name]);
        let _real = Process(command.current_dir(&directory).stdout(Stdio::null()).spawn().unwrap());
        until(async || {
            async { Wire::dial(&address).await?.read(0, Vec::new()).await }.await.is_ok()
        })
        .await;
        let expected = observe(&Wire::dial(&address).await.unwrap()).await;
        let (_server, wire) = start(Server::builder().key_order(order)).await;
        let seen = observe(&wire).await;
        seen.iter()
            .zip(&expected)
            .for_each(|(seen, expected)| assert_eq!(seen, expected, "{name}"));
        assert_eq!(seen.len(), expected.len());
    }
}
