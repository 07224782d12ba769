//! Instances of a service register themselves, and a gateway finds them in a mirror.

mod common;

use oxeye::{Client, Mirror, RegistrationEvent};

async fn show(instances: &Mirror, count: usize) -> common::Result {
    let now = instances.wait_until(|now| now.len() == count).await?;
    println!("the gateway sends to {:?}", now.iter().map(|it| &it.value).collect::<Vec<_>>());
    Ok(())
}

#[tokio::main]
async fn main() -> common::Result {
    let (address, _server) = common::server().await?;
    let gateway = Client::connect(&address).await?;
    let instances = gateway.mirror("/discovery/api/").await?;

    let (one, two) = (Client::connect(&address).await?, Client::connect(&address).await?);
    let first = one.register("/discovery/api/1", "10.0.0.1:8080").await?;
    let _second = two.register("/discovery/api/2", "10.0.0.2:8080").await?;
    show(&instances, 2).await?;

    println!("the second instance stops");
    two.close().await;
    show(&instances, 1).await?;

    println!("the first instance's record is deleted, as after a lost session");
    gateway.delete("/discovery/api/1").await?;
    while let Some(RegistrationEvent::Lost(cause)) = first.try_next().await? {
        println!("it notices: {cause}");
    }
    println!("it has registered again");
    show(&instances, 1).await?;

    first.deregister().await?;
    show(&instances, 0).await?;
    tokio::join!(gateway.close(), one.close());
    Ok(())
}
