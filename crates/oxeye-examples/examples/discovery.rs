//! Instances of a service register themselves, and a gateway finds them in a mirror.

mod common;

use oxeye::{Client, Mirror};

async fn show(instances: &Mirror, expected: &[&str]) -> common::Result {
    instances.wait_until(|now| now.iter().map(|it| &it.value).eq(expected)).await?;
    println!("the gateway sends to {expected:?}");
    Ok(())
}

#[tokio::main]
async fn main() -> common::Result {
    let (address, _server) = common::server().await?;
    let instances = Client::connect(&address).await?.mirror("/discovery/api/").await?;

    // Each record is put back after a lost session, for as long as its registration lives.
    let (one, two) = (Client::connect(&address).await?, Client::connect(&address).await?);
    let first = one.register_if_absent("/discovery/api/1", "10.0.0.1:8080").await?;
    let _second = two.register_if_absent("/discovery/api/2", "10.0.0.2:8080").await?;
    show(&instances, &["10.0.0.1:8080", "10.0.0.2:8080"]).await?;

    println!("the second instance stops, and the first moves");
    two.close().await;
    first.update("10.0.0.1:9090").await?;
    show(&instances, &["10.0.0.1:9090"]).await?;

    first.deregister().await?;
    show(&instances, &[]).await
}
