//! Measures mirrors, subscriptions and locks: `cargo bench -p oxeye --bench recipes [-- PART]`.
//!
//! The servers are embedded and in memory, or real ones if `OXIA_BIN` is set. The cases of a
//! comparison take turns, so that other load on the machine falls on them alike.

mod heap;
mod locks;
mod mirrors;
mod shards;

use std::time::Duration;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    // `cargo test --all-targets` runs this too, without the flag.
    let runs = |part| has("--bench") && (arguments.len() == 1 || has(part));
    if runs("mirrors") {
        mirrors::measure().await?;
    }
    if runs("shards") {
        shards::measure().await?;
    }
    if runs("locks") {
        locks::measure().await?;
    }
    Ok(())
}

/// The median, in milliseconds.
fn median(samples: &mut [Duration]) -> f64 {
    samples.sort();
    samples[samples.len() / 2].as_secs_f64() * 1000.0
}

/// Prints the figures of some cases, and the ratio of the last to the first.
fn row<const N: usize>(label: &str, figures: [f64; N]) {
    let cells = figures.map(|figure| format!("{figure:.2}")).join(" | ");
    println!("| {label} | {cells} | {:.2} |", figures[N - 1] / figures[0]);
}

fn head<const N: usize>(label: &str, cases: [&str; N]) {
    println!("\n| {label} | {} | Ratio |\n|---|{}", cases.join(" | "), "--:|".repeat(N + 1));
}
