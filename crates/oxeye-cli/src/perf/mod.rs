//! `perf`.

mod load;
mod stats;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, value_parser};
use oxeye::{Client, MAX_WRITE_BYTES};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval_at};

use self::load::Load;
use self::stats::Stats;
use crate::logs::hushed;
use crate::options::Connection;
use crate::options::values::duration;
use crate::output::{Output, tell};
use crate::stop::Stop;

const REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// Measure throughput and latency
///
/// It reads and overwrites the keys key-0, key-1, ... and leaves them behind. It reports every 10
/// seconds, and ends with one line of JSON for the whole run.
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye perf --rate 1000
  oxeye perf --rate 0 --outstanding 10000 --read-write-percent 0 --duration 30s")]
pub(crate) struct Perf {
    /// Operations a second; 0 is as many as possible
    #[arg(short, long, default_value = "100", value_parser = rate)]
    rate: f64,
    /// The most operations in flight
    #[arg(long, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    outstanding: u32,
    /// Stop after this long, instead of at a signal
    #[arg(long, value_parser = duration)]
    duration: Option<Duration>,
    /// The share of reads, in percent
    #[arg(short = 'p', long, value_name = "PERCENT", default_value = "80", value_parser = percent)]
    read_write_percent: f64,
    /// The number of keys to pick from
    #[arg(long, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    keys_cardinality: u32,
    /// The size of a value
    #[arg(short = 's', long, value_name = "BYTES", default_value_t = 128)]
    #[arg(value_parser = value_parser!(u32).range(..MAX_WRITE_BYTES as i64))]
    value_size: u32,
    /// Write new random bytes each time, instead of zeros
    #[arg(long)]
    random_payload: bool,
    /// The most operations in one batch
    #[arg(long, value_name = "N", default_value_t = 1000)]
    max_requests_per_batch: usize,
    #[arg(long, hide = true, value_parser = duration)]
    batch_linger: Option<Duration>,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    (text.parse().ok().filter(|rate| *rate == 0.0 || (1e-3..=1e9).contains(rate)))
        .ok_or("write 0, or a number from 0.001 to 1000000000")
}

fn percent(text: &str) -> Result<f64, &'static str> {
    (text.parse().ok().filter(|share| (0.0..=100.0).contains(share)))
        .ok_or("write a number from 0 to 100")
}

impl Perf {
    pub(crate) async fn run(
        self,
        options: &Connection,
        out: &mut Output,
        stop: &Stop,
    ) -> Result<()> {
        if self.batch_linger.is_some() {
            tell("note", "--batch-linger has no effect: oxeye batches without a timer");
        }
        let builder = options.builder()?.max_batch_operations(self.max_requests_per_batch);
        let client = stop.interrupts(hushed(builder.connect())).await?;
        let outcome = self.measure(&client, out, stop).await;
        client.close().await;
        outcome
    }

    async fn measure(&self, client: &Client, out: &mut Output, stop: &Stop) -> Result<()> {
        let load = Arc::new(Load::new(self, client.clone()));
        let mut callers: JoinSet<()> =
            (0..self.outstanding).map(|caller| load.clone().call(caller as usize)).collect();
        let mut total = Stats::new();
        let reporting = async {
            let mut reports = interval_at(load.start + REPORT_INTERVAL, REPORT_INTERVAL);
            let mut since = load.start;
            loop {
                tokio::select! {
                    biased;
                    () = load.finished(&mut callers) => return Ok(()),
                    _ = reports.tick() => {}
                }
                let (recent, now) = (load.take_stats(), Instant::now());
                total.add(&recent);
                recent.print_interval(now - std::mem::replace(&mut since, now), out)?;
            }
        };
        stop.ends(reporting).await?;
        let elapsed = load.start.elapsed();
        callers.shutdown().await;
        total.add(&load.take_stats());
        total.print_total(elapsed, out)?;
        match &total.first_failure {
            Some(error) if total.succeeded() == 0 => bail!("every operation failed: {error}"),
            Some(error) => tell("warning", format_args!("some operations failed: {error}")),
            None => {}
        }
        Ok(())
    }
}
