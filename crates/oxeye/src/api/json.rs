//! Typed values, stored as JSON.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{Client, Put};
use crate::types::{Error, ErrorKind, Key, Record, Result, Value};

impl Client {
    /// Like [`put`](Self::put), with `value` written as JSON. Needs the `json` feature.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = oxeye_server::Server::in_memory().await?;
    /// # let client = oxeye::Client::connect(server.address().to_string()).await?;
    /// client.put_json("/ports", &[80, 443])?.if_absent().await?;
    ///
    /// let record = client.get("/ports").await?.unwrap();
    /// assert_eq!(record.json::<Vec<u16>>()?, [80, 443]);
    /// # Ok(()) }
    /// ```
    pub fn put_json(&self, key: impl Into<Key>, value: &(impl Serialize + ?Sized)) -> Result<Put> {
        let key = key.into();
        let json = serde_json::to_vec(value).map_err(|error| {
            let why = format_args!("the value cannot be written as JSON: {error}");
            Error::new(ErrorKind::InvalidValue, why).for_key(&key)
        })?;
        Ok(self.put(key, json))
    }
}

impl Value {
    /// Reads the value as JSON, with or without a byte-order mark. Needs the `json` feature.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        let json = self.strip_prefix("\u{feff}".as_bytes()).unwrap_or(self);
        serde_json::from_slice(json).map_err(|error| {
            let why = format_args!("the value is not the expected JSON: {error}");
            Error::new(ErrorKind::InvalidValue, why)
        })
    }
}

impl Record {
    /// Like [`Value::json`], with the record's key and shard in an error.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        self.value.json().map_err(|error| error.for_key(&self.key).on_shard(self.shard))
    }
}
