//! Three nodes campaign. One leads for a while, and a standby takes over when it steps down.

mod common;

use std::time::Duration;

use oxeye::Client;
use tokio::task::JoinSet;

const ELECTION: &str = "scheduler";

async fn node(address: String, name: &'static str) -> common::Result {
    let client = Client::connect(address).await?;
    let leadership = client.election(ELECTION).campaign(name).await?;
    println!("{name} leads, with the token {}", leadership.token());
    // The work stops as soon as the lead may be lost, which is before anybody else has it.
    let work = tokio::time::sleep(Duration::from_millis(200));
    tokio::select! {
        () = work => leadership.resign().await?,
        cause = leadership.lost() => println!("{name} has lost the lead: {cause}"),
    }
    client.close().await;
    Ok(())
}

#[tokio::main]
async fn main() -> common::Result {
    let (address, _server) = common::server().await?;
    let observer = Client::connect(&address).await?;
    let _listener = observer.election(ELECTION).observe().await?.listen(|leader| async move {
        match leader {
            Some(leader) => println!("  observer: the leader is {}", leader.value),
            None => println!("  observer: nobody leads"),
        }
    });

    let nodes = ["ash", "birch", "cedar"].map(|name| node(address.clone(), name));
    let results = JoinSet::from_iter(nodes).join_all().await;
    observer.close().await;
    results.into_iter().collect()
}
