//! Addresses as people type them and as servers advertise them.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;

use http::uri::Authority;

use crate::types::{Error, Result};

const DEFAULT_PORT: u16 = 6648;

/// A node to connect to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address {
    /// The `host:port` that is dialled.
    pub(crate) target: Arc<str>,
    /// The `host:port` by which the node knows itself.
    pub(crate) name: Arc<str>,
    pub(crate) tls: bool,
}

impl Address {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let wrong = |why: &str| {
            Error::config(format_args!(
                "{text:?} is not an address: {why}; write host, host:port, [::1]:6648 or \
                 tls://host:port"
            ))
        };
        if text.contains('@') {
            // What stands before the `@` may be a password, so it is not quoted.
            return Err(Error::config("an address has no user name or password; write host:port"));
        }
        let (scheme, mut rest) = text.trim().split_once("://").unwrap_or(("", text.trim()));
        let tls = match scheme.to_ascii_lowercase().as_str() {
            "" | "http" | "grpc" | "oxia" | "tcp" => false,
            // In gRPC's own forms a name server could stand before the third slash.
            "dns" | "passthrough" => {
                rest = rest.strip_prefix('/').ok_or_else(|| wrong("it needs three slashes"))?;
                false
            }
            "tls" | "https" | "grpcs" => true,
            _ => return Err(wrong("its scheme is unknown")),
        };
        let rest = rest.trim_end_matches('/');
        if rest.parse::<Ipv6Addr>().is_ok() {
            return Err(wrong("an IPv6 host needs brackets"));
        }
        let authority: Authority = rest.parse().map_err(|_| wrong("it is malformed"))?;
        let host = authority.host();
        let port = match &rest[host.len()..] {
            _ if host.is_empty() => return Err(wrong("it has no host")),
            "" => DEFAULT_PORT,
            _ => (authority.port_u16().filter(|&port| port != 0))
                .ok_or_else(|| wrong("its port is not a number from 1 to 65535"))?,
        };
        let target: Arc<str> = format!("{host}:{port}").into();
        Ok(Self { name: target.clone(), target, tls })
    }
}

/// The addresses that the user gave, and the namespace that they name, as Pulsar's
/// `oxia://host:port/namespace` does. Each text is a list with commas.
pub(super) fn parse_seeds(texts: &[String]) -> Result<(Vec<Address>, Option<String>)> {
    let is_oxia = |text: &str| text.get(..7).is_some_and(|it| it.eq_ignore_ascii_case("oxia://"));
    let (mut seeds, mut namespace) = (Vec::new(), None);
    for list in texts.iter().map(|list| list.trim()) {
        for mut text in list.split(',').map(str::trim) {
            let host = text.find("://").map_or(0, |scheme| scheme + 3);
            if (is_oxia(text) || (is_oxia(list) && host == 0))
                && let Some(slash) = text[host..].find('/').filter(|_| !text.contains('@'))
            {
                let name = text[host + slash..].trim_matches('/');
                text = &text[..host + slash];
                if !name.is_empty() && *namespace.get_or_insert(name) != name {
                    return Err(Error::config("the addresses name different namespaces"));
                }
            }
            // As in Go, a port alone means this machine, by IPv4 or IPv6.
            let is_port = text.strip_prefix(':').is_some_and(|port| port.parse::<u16>().is_ok());
            seeds.push(Address::parse(&if is_port {
                format!("localhost{text}")
            } else {
                text.into()
            })?);
        }
    }
    Ok((seeds, namespace.map(String::from)))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_forms_are_understood() {
        for (text, target, tls) in [
            ("oxia", "oxia:6648", false),
            (" Oxia.svc:1\r\n", "Oxia.svc:1", false),
            ("[::1]:7", "[::1]:7", false),
            ("[::1]", "[::1]:6648", false),
            ("HTTP://a:1/", "a:1", false),
            ("tls://a", "a:6648", true),
            ("https://a:443", "a:443", true),
        ] {
            let address = Address::parse(text).unwrap();
            assert_eq!((&*address.target, address.tls), (target, tls), "{text}");
        }
    }

    #[test]
    fn addresses_work_as_they_are_pasted() {
        for (text, targets, namespace) in [
            ("oxia://a:1/broker", "a:1", Some("broker")),
            (" OXIA://a/broker/\r\n", "a:6648", Some("broker")),
            ("oxia://a:1,[::1]:2/broker", "a:1 [::1]:2", Some("broker")),
            ("oxia://a:1/x, oxia://b:2/x", "a:1 b:2", Some("x")),
            ("oxia://a:1/", "a:1", None),
            ("dns:///a:1,passthrough:///b", "a:1 b:6648", None),
            (":7", "localhost:7", None),
        ] {
            let (seeds, found) = parse_seeds(&[text.into()]).unwrap();
            let seeds: Vec<_> = seeds.iter().map(Address::to_string).collect();
            assert_eq!((&*seeds.join(" "), found.as_deref()), (targets, namespace), "{text}");
        }
        for text in
            ["oxia://a/x,oxia://b/y", "oxia:///x", "dns://10.0.0.2/a:1", "tls://a/x", "a,b/x"]
        {
            assert!(parse_seeds(&[text.into()]).is_err(), "{text}");
        }
    }

    #[test]
    fn a_wrong_form_is_shown_the_right_one() {
        for text in ["", ":6648", "a:", "a:0", "a:x", "a:70000", "::1", "ftp://a", "a:1/b", "a b"] {
            let message = Address::parse(text).unwrap_err().to_string();
            assert!(message.contains("write host, host:port"), "{text}: {message}");
        }
        assert!(!Address::parse("me:secret@a:1").unwrap_err().to_string().contains("secret"));
    }
}
