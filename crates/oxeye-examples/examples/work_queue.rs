//! A producer pushes jobs, and two workers share them.
//!
//! A job stays in the queue until it is acknowledged. If its worker dies first, another takes it.

mod common;

use std::time::Duration;

use oxeye::Client;

async fn work(address: &str, name: &str) -> common::Result {
    let client = Client::connect(address).await?;
    let queue = client.queue("thumbnails");
    while let Some(job) = queue.take_unless_empty().await? {
        tokio::time::sleep(Duration::from_millis(50)).await;
        println!("{name} has done {}", job.value());
        job.ack().await?;
    }
    client.close().await;
    Ok(())
}

#[tokio::main]
async fn main() -> common::Result {
    let (address, _server) = common::server().await?;
    let queue = Client::connect(&address).await?.queue("thumbnails");
    for number in 1..=6 {
        queue.push(format!("thumbnail {number}")).await?;
    }
    tokio::try_join!(work(&address, "ash"), work(&address, "birch"))?;
    println!("{} jobs are left", queue.len().await?);
    Ok(())
}
