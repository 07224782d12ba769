//! Three nodes campaign. One leads for a while, and a standby takes over when it is done.

mod common;

use std::time::Duration;

use oxeye::Client;

async fn node(address: &str, name: &str) -> common::Result {
    let client = Client::connect(address).await?;
    let election = client.election("scheduler");
    // The job is dropped as soon as the lead may be lost, and runs again at the next lead.
    let job = election.lead(name, async |lead| {
        println!("{name} leads, with the token {}", lead.token());
        tokio::time::sleep(Duration::from_millis(200)).await;
        lead.put("/scheduler/last-run-by", name).await
    });
    println!("it has written {}", job.await??);
    client.close().await;
    Ok(())
}

#[tokio::main]
async fn main() -> common::Result {
    let (address, _server) = common::server().await?;
    tokio::try_join!(node(&address, "ash"), node(&address, "birch"), node(&address, "cedar"))?;
    Ok(())
}
