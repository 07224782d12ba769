//! Measures what a job costs as the backlog and the number of workers grow:
//! `cargo bench -p oxeye --bench queues`.
//!
//! The server is embedded and in memory, or a real one if `OXIA_BIN` is set. Each worker is a client
//! of its own, and acknowledges at once, which makes them race as much as they can.

use std::time::Instant;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use oxeye::Client;
use oxeye_testkit::TestServer;
use tokio::runtime::{Builder, Runtime};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// How many jobs are done in each case, from the front of its backlog.
const DONE: usize = 10_000;
const VALUE: [u8; 100] = [b'x'; 100];

fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    println!(
        "| Backlog | Workers | Operations per job | Peak heap per worker, kB | Jobs a second | Pushes a second |"
    );
    println!("|--:|--:|--:|--:|--:|--:|");
    let runtime = Runtime::new()?;
    for (backlog, workers) in [(10_000, 2), (100_000, 2), (10_000, 50), (100_000, 50)] {
        let server = runtime.block_on(TestServer::start())?;
        let pushes = runtime.block_on(fill(server.address(), backlog))?;
        // The workers have this thread to themselves, so its heap is theirs.
        let (own, mut outcome) = (Builder::new_current_thread().enable_all().build()?, None);
        let heap = allocation_counter::measure(|| {
            outcome = Some(own.block_on(work(server.address(), workers)));
        });
        let (operations, rate) = outcome.ok_or("the workers have not run")??;
        let heap = heap.bytes_max as usize / workers / 1000;
        println!("| {backlog} | {workers} | {operations:.1} | {heap} | {rate:.0} | {pushes:.0} |");
    }
    Ok(())
}

/// Returns the pushes a second, with 1,000 outstanding.
async fn fill(address: &str, jobs: usize) -> Result<f64> {
    let (queue, start) = (Client::connect(address).await?.queue("q"), Instant::now());
    let pushes = stream::iter(0..jobs).map(|_| queue.push(&VALUE)).buffer_unordered(1000);
    pushes.try_for_each(async |_| Ok(())).await?;
    Ok(jobs as f64 / start.elapsed().as_secs_f64())
}

/// Returns the puts, deletes, gets and scans per job, and the jobs a second.
async fn work(address: &str, workers: usize) -> Result<(f64, f64)> {
    let connect = |_| Client::builder(address).collect_metrics().connect();
    let (clients, start) = (try_join_all((0..workers).map(connect)).await?, Instant::now());
    let work = |client: &Client| {
        let queue = client.queue("q");
        tokio::spawn(async move {
            for _ in 0..DONE / workers {
                queue.take().await?.ack().await?;
            }
            oxeye::Result::Ok(())
        })
    };
    try_join_all(clients.iter().map(work)).await?.into_iter().collect::<oxeye::Result<()>>()?;
    let rate = DONE as f64 / start.elapsed().as_secs_f64();
    let metrics = clients.iter().filter_map(Client::metrics).flatten();
    let operations = metrics.filter(|it| it.name == "oxeye.operation.duration");
    Ok((operations.filter_map(|it| it.count).sum::<u64>() as f64 / DONE as f64, rate))
}
