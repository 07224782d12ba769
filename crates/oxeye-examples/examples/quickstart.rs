//! Writes a setting, watches it across several renewals of the subscription, and closes.
//!
//! It runs on an embedded server, or on the one that `OXIA_ADDRESS` names.

use std::time::Duration;

use oxeye::{Client, Event, Status};
use oxeye_server::Server;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (address, server) = match std::env::var("OXIA_ADDRESS") {
        Ok(address) => (address, None),
        Err(_) => {
            let server = Server::in_memory().await?;
            (server.address(), Some(server))
        }
    };
    // Calls are renewed after 5 to 10 minutes by default. This shows it happening.
    let max_age = Duration::from_millis(400);
    let client = Client::builder(address).subscription_max_age(max_age).connect().await?;
    let mut events = client.notifications().prefix("/quickstart/").await?;

    for limit in ["10", "20", "30"] {
        client.put("/quickstart/limit", limit).await?;
        if let Some(Event::Created { key, .. } | Event::Modified { key, .. }) =
            events.try_next().await?
            && let Some(record) = client.get(&key).await?
        {
            println!("{key} = {}", record.value);
        }
        tokio::time::sleep(max_age).await;
    }
    client.delete("/quickstart/limit").await?;
    if let Some(Event::Deleted { key, .. }) = events.try_next().await? {
        println!("{key} deleted");
    }

    let Status { shards, .. } = events.status();
    let renewals: u64 = shards.values().map(|health| health.renewals).sum();
    println!("calls renewed meanwhile: {renewals}");
    client.close().await;
    if let Some(server) = server {
        server.shutdown().await;
    }
    Ok(())
}
