//! The server that an example runs on.

use oxeye_server::Server;

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The address in `OXIA_ADDRESS`, or else that of an embedded server, which runs until it is
/// dropped.
pub(crate) async fn server() -> Result<(String, Option<Server>)> {
    if let Ok(address) = std::env::var("OXIA_ADDRESS") {
        return Ok((address, None));
    }
    let server = Server::in_memory().await?;
    Ok((server.address(), Some(server)))
}
