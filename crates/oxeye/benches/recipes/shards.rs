//! The time to open a subscription or a mirror, by the number of shards.

use std::time::Instant;

use futures_util::future::try_join_all;
use oxeye::Client;
use oxeye_testkit::TestServer;

use crate::{Result, head, median, row};

const SHARDS: [u32; 3] = [256, 512, 1024];
const RECORDS_PER_SHARD: u32 = 10;
const OPENINGS: usize = 9;

pub(crate) async fn measure() -> Result<()> {
    let mut servers = Vec::new();
    for shards in SHARDS {
        let server = TestServer::builder().shards(shards).start().await?;
        let writer = Client::connect(server.address()).await?;
        let put = |n| writer.put(format!("/records/{n}"), "value").into_future();
        try_join_all((0..shards * RECORDS_PER_SHARD).map(put)).await?;
        writer.close().await;
        servers.push(server);
    }
    let (mut subscriptions, mut mirrors) = (SHARDS.map(|_| vec![]), SHARDS.map(|_| vec![]));
    for index in [0, 1, 2].repeat(OPENINGS) {
        let (client, start) = (Client::connect(servers[index].address()).await?, Instant::now());
        let _events = client.notifications().await?;
        subscriptions[index].push(start.elapsed());
        client.close().await;

        let (client, start) = (Client::connect(servers[index].address()).await?, Instant::now());
        let _mirror = client.mirror("/records/").await?;
        mirrors[index].push(start.elapsed());
        client.close().await;
    }
    head("Time to open, ms", ["256 shards", "512 shards", "1,024 shards"]);
    row("A subscription", subscriptions.each_mut().map(|samples| median(samples)));
    row("A mirror", mirrors.each_mut().map(|samples| median(samples)));
    Ok(())
}
