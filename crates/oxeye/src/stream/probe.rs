//! The liveness loop of every kind of subscription: it reads a call, and probes while that is quiet.

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};

use super::liveness::{Due, Liveness};
use super::{Ending, next_message};
use crate::runtime::{BoxFuture, or_pending};
use crate::transport::Call;
use crate::types::{Error, Result};

/// What one kind of subscription does while a call is open. An `Ending` from any method ends it.
pub(crate) trait Probe: Send {
    /// What a probe finds out.
    type Finding: Send;

    /// The error of a call that a probe has found to be behind, and that has not caught up.
    const SILENT: &str = "the call is silent";

    /// When the next probe is due. The kind tells it what messages and findings mean.
    fn liveness(&mut self) -> &mut Liveness;

    /// Asks the server for the truth. `is_check` says that the liveness timer wants it, not a [`Cue`].
    fn probe(&mut self, is_check: bool) -> BoxFuture<Self::Finding>;

    /// Takes what a probe has found. A call that is current is reported as `Signal::Confirmed`.
    fn on_finding(&mut self, finding: Self::Finding) -> Result<Option<Ending>>;

    /// Takes a message. It drops the `running` probe if the message makes that pointless.
    fn on_message(
        &mut self,
        message: Bytes,
        running: &mut Option<BoxFuture<Self::Finding>>,
    ) -> impl Future<Output = Result<Option<Ending>>> + Send;

    /// Waits for whatever else the kind attends to. It is dropped whenever something else happens.
    fn cue(&mut self, is_probing: bool) -> impl Future<Output = Cue> + Send;
}

pub(crate) enum Cue {
    /// The liveness may have changed.
    Look,
    Probe,
    End(Ending),
}

/// Runs until the call should end. A kind that probes a node, and not its call, gives none.
pub(crate) async fn follow<P: Probe>(kind: &mut P, mut call: Option<&mut Call>) -> Result<Ending> {
    let mut running = None;
    // One timer serves the whole call. It is set again when it fires early, not for each message.
    let mut timer = std::pin::pin!(sleep_until(Instant::now()));
    let progress = |call: &Option<&mut Call>| call.as_ref().map_or(0, |call| call.progress());
    let mut received = progress(&call);
    loop {
        let is_probing = running.is_some();
        let due = kind.liveness().next().filter(|_| !is_probing);
        if let Some((at, _)) = due.filter(|(at, _)| *at < timer.deadline() || timer.is_elapsed()) {
            timer.as_mut().reset(at);
        }
        let mut ending = None;
        tokio::select! {
            biased;
            message = or_pending(call.as_deref_mut().map(next_message)) => {
                received = progress(&call);
                ending = kind.on_message(message?, &mut running).await?;
            }
            finding = or_pending(running.as_mut()) => {
                running = None;
                ending = kind.on_finding(finding)?;
            }
            cue = kind.cue(is_probing) => match cue {
                Cue::Look => {}
                Cue::Probe => running = Some(kind.probe(false)),
                Cue::End(ending) => return Ok(ending),
            },
            () = &mut timer, if due.is_some() => match due.filter(|(at, _)| *at <= Instant::now()) {
                None => {}
                Some(_) if progress(&call) > received => {
                    received = progress(&call);
                    kind.liveness().arriving(Instant::now());
                }
                Some((_, Due::Check)) => running = Some(kind.probe(true)),
                Some((_, Due::Silent)) => return Err(Error::unavailable(P::SILENT)),
            },
        }
        if let Some(ending) = ending {
            return Ok(ending);
        }
    }
}
