//! A service reads a typed setting while an operator changes it, once to something that is wrong.

mod common;

use oxeye::{Client, LiveEvent};

const LIMIT: &str = "/live-config/limit";

#[tokio::main]
async fn main() -> common::Result {
    let (address, _server) = common::server().await?;
    let (service, operator) = (Client::connect(&address).await?, Client::connect(&address).await?);
    let limit = service.watch_json::<u32>(LIMIT).await?;

    for value in ["10", "twenty", "20"] {
        operator.put(LIMIT, value).await?;
        if let Some(LiveEvent::Invalid { error, .. }) = limit.try_next().await? {
            println!("ignored: {error}");
        }
        // A read is local, so it can stand on the path of every request.
        println!("serving with the limit {}", limit.get()?.ok_or("no limit is set")?);
    }

    operator.delete(LIMIT).await?;
    tokio::join!(service.close(), operator.close());
    Ok(())
}
