//! `health`.

use oxeye_testkit::{Method, Proxy};

use crate::support::*;

#[tokio::test]
async fn it_succeeds_only_while_every_shard_answers() {
    let (server, _) = stage(3).await;
    let proxy = Proxy::start(&server).unwrap();
    let shell = Shell::at(proxy.address());
    assert_eq!(shell.run("health").await.quietly(0).text(), "healthy: 3 of 3 shards answer\n");
    proxy.calls(Method::Read).shard(1).mute();
    let ended = shell.run("health --json --request-timeout 3s").await;
    let ended = ended.failed(1, "1 of 3 shards did not answer").told("shard 1");
    assert_eq!(ended.json(), [json!({"healthy": false, "shards": 3, "failed": 1})]);
    Shell::without_server().run("health").await.failed(1, "cannot connect");
}
