//! A service reads its settings from a mirror while an operator changes them.

mod common;

use oxeye::{Change, Client};

#[tokio::main]
async fn main() -> common::Result {
    let (address, _server) = common::server().await?;
    let (service, operator) = (Client::connect(&address).await?, Client::connect(&address).await?);
    operator.put("/live-config/limit", "10").await?;
    operator.put("/live-config/features/search", "on").await?;

    let config = service.mirror("/live-config/").await?;
    let (settings, mut changes) = config.changes()?;
    for setting in &settings {
        println!("starting with {} = {}", setting.key, setting.value);
    }

    operator.put("/live-config/limit", "20").await?;
    operator.delete("/live-config/features/search").await?;
    for _ in 0..2 {
        match changes.try_next().await? {
            Some(Change::Put(setting)) => println!("{} is now {}", setting.key, setting.value),
            Some(Change::Delete(setting)) => println!("{} was removed", setting.key),
            _ => break,
        }
    }

    // A read is local, so it can stand on the path of every request.
    let limit = config.get("/live-config/limit")?.ok_or("no limit is set")?.value;
    println!("serving with the limit {limit}; healthy: {}", config.status().is_healthy());

    operator.delete("/live-config/limit").await?;
    tokio::join!(service.close(), operator.close());
    Ok(())
}
