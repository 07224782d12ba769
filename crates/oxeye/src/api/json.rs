//! Typed values, stored as JSON.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{Client, Put, Update};
use crate::recipes::{LiveMap, LiveValue};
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
        let json = encode(&key, value)?;
        Ok(self.put(key, json))
    }

    /// Like [`update`](Self::update), for a value that is JSON. It returns the new value. If the
    /// stored one is not a `T`, nothing is written. Needs the `json` feature.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = oxeye_server::Server::in_memory().await?;
    /// # let client = oxeye::Client::connect(server.address().to_string()).await?;
    /// let add = |old: Option<Vec<u16>>| [old.unwrap_or_default(), vec![443]].concat();
    /// assert_eq!(client.update_json("/ports", add).await?, [443]);
    /// # Ok(()) }
    /// ```
    pub fn update_json<'a, T: Serialize + DeserializeOwned + 'a>(
        &self,
        key: impl Into<Key>,
        mut change: impl FnMut(Option<T>) -> T + Send + 'a,
    ) -> Update<'a, T> {
        let key = key.into();
        let update = self.try_update(key.clone(), move |old| {
            let json = encode(&key, &change(old.map(Record::json).transpose()?))?;
            // What cannot be read back, such as a NaN, would stop every later update.
            json.json::<T>().map_err(|error| error.for_key(&key)).map(|_| Some(json))
        });
        update.giving(|written| written.json())
    }

    /// Like [`watch_with`](Self::watch_with), for a value that is JSON. Needs the `json` feature.
    pub async fn watch_json<T>(&self, key: impl Into<Key>) -> Result<LiveValue<T>>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        self.watch_with(key, Record::json).await
    }

    /// Like [`mirror_with`](Self::mirror_with), for values that are JSON. Needs the `json` feature.
    pub async fn mirror_json<T>(&self, prefix: impl Into<Key>) -> Result<LiveMap<T>>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        self.mirror_with(prefix, Record::json).await
    }
}

fn encode(key: &Key, value: &(impl Serialize + ?Sized)) -> Result<Value> {
    serde_json::to_vec(value).map(Value::from).map_err(|error| {
        let why = format_args!("the value cannot be written as JSON: {error}");
        Error::new(ErrorKind::InvalidValue, why).for_key(key)
    })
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
