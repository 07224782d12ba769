//! The counters' text for Prometheus.

use std::fmt::{self, Display};
use std::sync::Arc;

use oxeye_proto::method::Method;
use tonic::Code;

use crate::counters::Counter;
use crate::node::Node;

/// A handle on a server's metrics. Its [`Display`] is their current values in Prometheus's text
/// format, version 0.0.4. It does not keep the server running.
#[derive(Clone)]
pub struct Metrics(pub(crate) Arc<Node>);

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}

impl Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counters = &self.0.counters;
        let methods = || Method::ALL.iter().map(|&method| (labels(method), method));
        let started =
            methods().map(|(labels, method)| (labels, counters.started[method as usize].get()));
        family(f, "grpc_server_started_total", "Calls started.", started)?;
        let handled = methods().flat_map(|(labels, method)| {
            let counts = counters.handled[method as usize].iter().map(Counter::get).zip(0..);
            counts.filter(|&(count, code)| count > 0 || code == 0).map(move |(count, code)| {
                (format!(r#"grpc_code="{}",{labels}"#, code_name(code.into())), count)
            })
        });
        family(f, "grpc_server_handled_total", "Calls ended.", handled)?;
        let open = methods().map(|(labels, method)| (labels, counters.open_calls(method)));
        family(f, "oxeye_server_open_calls", "Calls in progress.", open)?;
        let (shards, sessions) = {
            let live = self.0.live();
            (live.shards.len(), live.leases.sessions().len())
        };
        for (name, help, value) in [
            ("open_connections", "Connections in use.", counters.open_connections()),
            ("shards", "Shards served.", shards),
            ("sessions", "Live sessions.", sessions),
            ("writes_total", "Write requests.", counters.writes.get()),
            (
                "write_operations_total",
                "Operations in write requests.",
                counters.write_operations.get(),
            ),
            (
                "read_items_total",
                "Gets answered, and keys listed or scanned.",
                counters.items_read.get(),
            ),
            ("syncs_total", "Syncs of the log.", counters.syncs.get()),
            ("log_bytes_total", "Bytes of changes logged.", counters.log_bytes.get()),
            ("checkpoints_total", "Checkpoints completed.", counters.checkpoints.get()),
            ("merges_total", "Merges of tables completed.", counters.merges.get()),
            ("healthy", "1 while writes are being stored.", self.0.health.is_good().into()),
            (
                "storage_errors_total",
                "Commits, checkpoints and merges that failed.",
                counters.storage_errors.get(),
            ),
        ] {
            family(f, &format!("oxeye_server_{name}"), help, [(String::new(), value)])?;
        }
        Ok(())
    }
}

fn family(
    f: &mut fmt::Formatter<'_>,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (String, usize)>,
) -> fmt::Result {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
    samples.into_iter().try_for_each(|(labels, value)| match labels.is_empty() {
        true => writeln!(f, "{name} {value}"),
        false => writeln!(f, "{name}{{{labels}}} {value}"),
    })
}

fn labels(method: Method) -> String {
    let (service, name) = method.path()[1..].split_once('/').expect("a path has two parts");
    format!(r#"grpc_method="{name}",grpc_service="{service}""#)
}

/// The code as Oxia's metrics spell it.
fn code_name(code: Code) -> String {
    match code {
        Code::Ok => "OK".into(),
        Code::Cancelled => "Canceled".into(),
        _ => format!("{code:?}"),
    }
}
