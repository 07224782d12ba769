//! The global options that say how to reach a server.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use oxeye::{Client, ClientBuilder, KeyOrder, Tls, Token};

use super::values::{Interval, Maybe, duration, interval, key_order, pair};
use crate::exit::wrong_usage;

pub(crate) const HEADING: &str = "Connection";
const SECURITY: &str = "Security";
const MAX_SETTING_BYTES: u64 = 4 << 20;

#[derive(Args, Clone)]
#[command(next_help_heading = HEADING)]
pub(crate) struct Connection {
    /// host, host:port, tls://host:port or oxia://host:port/namespace; several are separated by commas
    #[arg(short = 'a', long, global = true, value_name = "ADDRESS")]
    #[arg(env = "OXIA_ADDRESS", hide_env_values = true, default_value = "localhost:6648")]
    pub(crate) service_address: String,
    /// The namespace [default: the one in an oxia:// address, or default]
    #[arg(short, long, global = true, value_name = "NAME")]
    #[arg(env = "OXIA_NAMESPACE", hide_env_values = true)]
    namespace: Option<String>,
    /// How long a request may take, with its retries [default: 30s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    pub(crate) request_timeout: Option<Duration>,
    /// How long connecting to a node may take, once its name is resolved [default: 5s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    pub(crate) connect_timeout: Option<Duration>,
    /// How long a lock outlives a holder that has gone silent
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    #[arg(default_value = "15s")]
    pub(crate) session_timeout: Duration,
    /// The longest that one call of a subscription lives before it is renewed, or `off`
    #[arg(long, global = true, value_name = "DURATION", value_parser = interval)]
    #[arg(default_value = "10m")]
    subscription_max_age: Interval,
    /// How long a quiet subscription goes unchecked, or `off` [default: 5s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = interval)]
    liveness_interval: Option<Interval>,
    /// The namespace's key order, where the server cannot be asked: hierarchical or natural
    #[arg(long, global = true, value_name = "ORDER", value_parser = key_order)]
    key_order: Option<KeyOrder>,
    /// Name this address in every call, instead of the one that is dialled
    #[arg(long, global = true, value_name = "HOST:PORT")]
    pub(crate) authority: Option<String>,
    /// Reach a leader at another address than it advertises (repeatable)
    #[arg(long, global = true, value_name = "ADVERTISED=REACHABLE", value_parser = pair)]
    map_leader: Vec<(String, String)>,
    /// Expect this name in servers' certificates, instead of their host
    #[arg(long, global = true, value_name = "NAME")]
    tls_server_name: Option<String>,

    /// The bearer token to send; for `serve`, the one to require
    #[arg(long, global = true, value_name = "TOKEN", help_heading = SECURITY)]
    auth_token: Option<String>,
    /// A file with the token; clients read it again when it changes
    #[arg(long, global = true, value_name = "FILE", help_heading = SECURITY)]
    auth_token_file: Option<PathBuf>,
    /// Trust these certificates (PEM); for `serve`, require client certificates that they signed
    #[arg(long, global = true, value_name = "FILE", help_heading = SECURITY)]
    pub(crate) tls_ca: Option<PathBuf>,
    /// The certificate chain to present (PEM)
    #[arg(long, global = true, value_name = "FILE", help_heading = SECURITY)]
    tls_cert: Option<PathBuf>,
    /// The private key of that certificate (PEM)
    #[arg(long, global = true, value_name = "FILE", help_heading = SECURITY)]
    tls_key: Option<PathBuf>,
}

impl Connection {
    pub(crate) fn builder(&self) -> Result<ClientBuilder> {
        self.builder_for(&self.service_address)
    }

    /// A builder with these options and another address.
    pub(crate) fn builder_for(&self, address: &str) -> Result<ClientBuilder> {
        let mut builder = Client::builder(address)
            .maybe(self.namespace.as_ref(), ClientBuilder::namespace)
            .maybe(self.connect_timeout, ClientBuilder::connect_timeout)
            .session_timeout(self.session_timeout)
            .maybe(self.request_timeout, ClientBuilder::request_timeout)
            .maybe(self.authority.as_ref(), ClientBuilder::authority)
            .maybe(self.key_order, ClientBuilder::key_order)
            .maybe(self.token()?, ClientBuilder::token)
            .maybe(self.tls()?, ClientBuilder::tls);
        builder = match self.subscription_max_age {
            Interval(Some(age)) => builder.subscription_max_age(age),
            Interval(None) => builder.disable_subscription_max_age(),
        };
        builder = match self.liveness_interval {
            Some(Interval(Some(every))) => builder.liveness_interval(every),
            Some(Interval(None)) => builder.disable_liveness_checks(),
            None => builder,
        };
        Ok(self.map_leader.iter().fold(builder, |builder, (from, to)| builder.map_leader(from, to)))
    }

    /// The token or its file, but never both.
    pub(crate) fn token_source(&self) -> Result<(Option<&str>, Option<&Path>)> {
        match (self.auth_token.as_deref(), self.auth_token_file.as_deref()) {
            (Some(_), Some(_)) => {
                Err(wrong_usage("give --auth-token or --auth-token-file, not both"))
            }
            source => Ok(source),
        }
    }

    pub(crate) fn token(&self) -> Result<Option<Token>> {
        let (token, file) = self.token_source()?;
        // Scripts for Oxia pass an empty token where none is needed.
        let token = token.filter(|token| !token.is_empty());
        Ok(token.map(Token::fixed).or(file.map(Token::file)))
    }

    /// The files of the certificate chain and of its key.
    pub(crate) fn identity_files(&self) -> Result<Option<(&Path, &Path)>> {
        match (&self.tls_cert, &self.tls_key) {
            (Some(chain), Some(key)) => Ok(Some((chain, key))),
            (None, None) => Ok(None),
            _ => Err(wrong_usage("--tls-cert and --tls-key go together")),
        }
    }

    /// Any of the TLS options turns TLS on. The client reads the files again as it connects.
    pub(crate) fn tls(&self) -> Result<Option<Tls>> {
        let (ca, name) = (self.tls_ca.as_ref(), self.tls_server_name.as_ref());
        let identity = self.identity_files()?;
        Ok((ca.is_some() || identity.is_some() || name.is_some()).then(|| {
            Tls::new()
                .maybe(ca, Tls::ca_file)
                .maybe(identity, |tls, (chain, key)| tls.identity_files(chain, key))
                .maybe(name, Tls::server_name)
        }))
    }
}

/// A second server. It gets none of the first one's credentials.
#[derive(Args)]
#[command(next_help_heading = "Target")]
pub(crate) struct Target {
    /// The target's address, in the forms of --service-address
    #[arg(long, value_name = "ADDRESS")]
    pub(crate) to: String,
    /// The target's namespace [default: the one in an oxia:// address, or the source's]
    #[arg(long, value_name = "NAME")]
    to_namespace: Option<String>,
    /// As --auth-token, for the target
    #[arg(long, value_name = "TOKEN")]
    to_auth_token: Option<String>,
    /// As --auth-token-file
    #[arg(long, value_name = "FILE")]
    to_auth_token_file: Option<PathBuf>,
    /// As --tls-ca
    #[arg(long, value_name = "FILE")]
    to_tls_ca: Option<PathBuf>,
    /// As --tls-cert
    #[arg(long, value_name = "FILE")]
    to_tls_cert: Option<PathBuf>,
    /// As --tls-key
    #[arg(long, value_name = "FILE")]
    to_tls_key: Option<PathBuf>,
    /// As --tls-server-name
    #[arg(long, value_name = "NAME")]
    to_tls_server_name: Option<String>,
    /// As --authority
    #[arg(long, value_name = "HOST:PORT")]
    to_authority: Option<String>,
    /// As --map-leader
    #[arg(long, value_name = "ADVERTISED=REACHABLE", value_parser = pair)]
    to_map_leader: Vec<(String, String)>,
    /// As --key-order
    #[arg(long, value_name = "ORDER", value_parser = key_order)]
    to_key_order: Option<KeyOrder>,
}

impl Target {
    /// A builder with the timeouts of `source`, whose `namespace` is the default.
    pub(crate) fn builder(&self, source: &Connection, namespace: &str) -> Result<ClientBuilder> {
        let address = self.to.trim().trim_end_matches('/').to_ascii_lowercase();
        let names_one = address.strip_prefix("oxia://").is_some_and(|rest| rest.contains('/'));
        let target = Connection {
            namespace: self.to_namespace.clone().or((!names_one).then(|| namespace.into())),
            auth_token: self.to_auth_token.clone(),
            auth_token_file: self.to_auth_token_file.clone(),
            tls_ca: self.to_tls_ca.clone(),
            tls_cert: self.to_tls_cert.clone(),
            tls_key: self.to_tls_key.clone(),
            tls_server_name: self.to_tls_server_name.clone(),
            authority: self.to_authority.clone(),
            map_leader: self.to_map_leader.clone(),
            key_order: self.to_key_order,
            ..source.clone()
        };
        target.builder_for(&self.to)
    }
}

/// The text of a small file, such as a certificate, without a byte-order mark.
pub(crate) fn read_setting(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_SETTING_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_SETTING_BYTES, "it is larger than 4 MiB");
        let text = str::from_utf8(&bytes).ok().context("it is not text in UTF-8")?;
        Ok(text.trim_start_matches('\u{feff}').to_owned())
    };
    read().map_err(|why| wrong_usage(format_args!("cannot read {}: {why}", path.display())))
}
