//! From a failure to the step that it belongs to, and to what to change.

use std::io;

use oxeye::{Error, ErrorKind, ErrorReason};
use serde::Serialize;

use super::dialler::Dial;
use super::report::Finding;

/// The steps of a call, in the order in which they can fail.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Step {
    Name,
    Connection,
    Tls,
    Token,
    Authority,
    Assignments,
    Leader,
    Subscription,
}

/// How a node was approached.
#[derive(Clone)]
pub(super) struct Path {
    pub(super) target: String,
    /// Whether the cluster named the node, rather than the user.
    pub(super) is_leader: bool,
    pub(super) tls: bool,
    pub(super) token: bool,
    pub(super) authority: Option<String>,
    pub(super) namespace: String,
}

impl Path {
    pub(super) fn authority(&self) -> &str {
        self.authority.as_deref().unwrap_or(&self.target)
    }
}

/// The step that failed, what is wrong, and what to change.
type Advice = (Step, String, String);

fn advice(step: Step, wrong: impl Into<String>, fix: impl Into<String>) -> Advice {
    (step, wrong.into(), fix.into())
}

/// Explains `error`, which ended the step `attempted`.
pub(super) fn diagnose(
    error: &Error,
    dial: Option<&Dial>,
    path: &Path,
    attempted: Step,
) -> Finding {
    let kinds: Vec<_> =
        std::iter::successors(Some(error), |e| e.cause()).map(Error::kind).collect();

    let (step, wrong, fix) = (dial.and_then(|dial| of_dial(dial, path)))
        .or_else(|| of_transport(error.reason(), &kinds, path))
        .unwrap_or_else(|| of_call(&kinds, error.reason(), path, attempted));
    Finding::failure(step, format!("{wrong} [{error}]"), fix)
}

fn of_dial(dial: &Dial, Path { target, is_leader, .. }: &Path) -> Option<Advice> {
    let (step, wrong, fix) = match dial {
        Dial::Connected { .. } => return None,
        Dial::Resolving => advice(
            Step::Name,
            format!("the resolver is slow to find the host of {target}"),
            "see whether each of this machine's name servers answers; clients wait up to 20 s, \
             and so does this check with --request-timeout 25s",
        ),
        Dial::Unresolved => advice(
            Step::Name,
            format!("the host of {target} cannot be found"),
            "check its spelling and this machine's DNS; a cluster's internal names work only inside it",
        ),
        Dial::Unreachable(_, io::ErrorKind::ConnectionRefused) => advice(
            Step::Connection,
            format!("nothing listens at {target}"),
            "start the server, or give its address with -a; Oxia serves clients on port 6648, and \
             `oxeye serve` listens only on loopback unless it is given -p",
        ),
        Dial::Connecting(_) | Dial::Unreachable(..) => advice(
            Step::Connection,
            format!("{target} cannot be reached"),
            "check the address, and the firewalls, routes and network policies on the way",
        ),
    };
    if !is_leader {
        return Some((step, wrong, fix));
    }
    let fix = format!(
        "clients connect to each leader themselves, at its `public` address. If the node is down, \
         start it; otherwise make that address reachable from here, or forward a port and give \
         --map-leader {target}=HOST:PORT"
    );
    Some((step, wrong, fix))
}

fn of_transport(reason: Option<ErrorReason>, kinds: &[ErrorKind], path: &Path) -> Option<Advice> {
    let tls = |wrong: &str, fix: &str| Some(advice(Step::Tls, wrong, fix));
    // Under TLS 1.3 a server refuses a client's certificate only after the handshake.
    let late_refusal = kinds.contains(&ErrorKind::Tls).then_some(ErrorReason::ClientCertificate);
    match reason.or(late_refusal)? {
        ErrorReason::NotHttp2 => tls(
            "the peer does not speak gRPC in the clear",
            "if it serves TLS, put tls:// before the address or give --tls-ca; if not, this is the \
             port of something else, such as the metrics, or of a proxy that lacks HTTP/2",
        ),
        ErrorReason::ConnectTimeout => Some(advice(
            if path.tls { Step::Tls } else { Step::Connection },
            format!("{} accepts connections, and then says nothing", path.target),
            "see whether the server is frozen or overloaded, and whether this is Oxia's client port",
        )),
        ErrorReason::ClientCertificate => tls(
            "the server wants a client certificate that it trusts",
            "give --tls-cert and --tls-key, with a certificate signed by the server's client CA",
        ),
        ErrorReason::CertificateName => tls(
            "the server's certificate is for another name",
            "connect by a name in the certificate, or give that name with --tls-server-name",
        ),
        ErrorReason::CertificateDates => tls(
            "the server's certificate has expired or is not valid yet",
            "renew the certificate, and check this machine's clock",
        ),
        ErrorReason::CertificateUntrusted => tls(
            "the server's certificate is not trusted",
            "give the certificate of the CA that signed it with --tls-ca",
        ),
        ErrorReason::NotTls => tls(
            "the server does not speak TLS",
            "leave out tls:// and the --tls options, or turn TLS on at the server",
        ),
        _ => None,
    }
}

fn of_call(
    kinds: &[ErrorKind],
    reason: Option<ErrorReason>,
    path: &Path,
    attempted: Step,
) -> Advice {
    let is_authority = reason == Some(ErrorReason::Authority);
    let is = |kind| kinds.contains(&kind);
    if is(ErrorKind::Unauthenticated) && path.token {
        advice(
            Step::Token,
            "the server refuses the token",
            "get a new one, and check that its issuer and audience are ones that the server allows",
        )
    } else if is(ErrorKind::Unauthenticated) {
        advice(Step::Token, "the server wants a token", "give --auth-token-file or --auth-token")
    } else if is(ErrorKind::PermissionDenied) && is_authority {
        let name = path.authority();
        advice(
            Step::Authority,
            format!("the cluster does not know itself as {name}"),
            format!(
                "add \"{name}\" to allowExtraAuthorities in the coordinator's cluster \
                 configuration, as for every proxy or load balancer; or use a node's `public` \
                 address, spelled exactly as it is there, with -a or --authority"
            ),
        )
    } else if is(ErrorKind::InvalidArgument) && is_authority {
        advice(
            Step::Authority,
            "the authority that reaches the server is not host:port",
            "have the proxy pass on the host with its port; in nginx, `grpc_set_header Host \
             $host:$server_port`",
        )
    } else if is(ErrorKind::PermissionDenied) {
        advice(
            Step::Token,
            "the server, or a proxy before it, forbids the call",
            "check what the token may do, and the proxy's access rules",
        )
    } else if is(ErrorKind::NamespaceNotFound) {
        advice(
            Step::Assignments,
            format!("there is no namespace {:?}", path.namespace),
            "check -n and OXIA_NAMESPACE, or create it; `oxeye serve` takes --namespaces",
        )
    } else if is(ErrorKind::NotificationsDisabled) {
        advice(
            attempted,
            "the namespace keeps no notifications, which watches, mirrors and locks need",
            "set notificationsEnabled for the namespace, or drop --notifications-enabled=false",
        )
    } else if is(ErrorKind::Unsupported) {
        advice(
            attempted,
            format!("{} is not Oxia's service for clients", path.target),
            "use the client port (6648), not the internal or admin one; a proxy must route \
             /io.oxia.proto.v1.OxiaClient/ there",
        )
    } else {
        of_silence(attempted, path)
    }
}

fn of_silence(attempted: Step, path: &Path) -> Advice {
    match attempted {
        Step::Subscription => advice(
            attempted,
            "the leader answers reads, but does not confirm a subscription",
            "a proxy on the way must pass streamed responses on at once, without buffering them",
        ),
        Step::Leader => advice(
            attempted,
            format!("{} does not answer a read", path.target),
            "try again in case an election is under way; otherwise see that node's log",
        ),
        _ => advice(
            attempted,
            format!("{} does not say where the shards are", path.target),
            "a new node needs up to 15 s to hear from the coordinator, so see whether that runs; \
             a proxy on the way must have a live upstream and must not buffer responses",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_host_is_the_users_to_mend_only_if_the_user_named_it() {
        let (target, namespace) = ("oxia-0.internal:6648".into(), "default".into());
        let given =
            Path { target, is_leader: false, tls: false, token: false, authority: None, namespace };
        let (step, wrong, fix) = of_dial(&Dial::Unresolved, &given).unwrap();
        assert_eq!(
            (step, &*wrong),
            (Step::Name, "the host of oxia-0.internal:6648 cannot be found")
        );
        assert!(fix.contains("DNS"));
        let (.., fix) = of_dial(&Dial::Unresolved, &Path { is_leader: true, ..given }).unwrap();
        assert!(fix.contains("--map-leader oxia-0.internal:6648="));
    }
}
