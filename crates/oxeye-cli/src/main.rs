//! The `oxeye` command line.

mod args;
mod doctor;
mod exit;
mod guarded;
mod health;
mod lock;
mod logs;
mod options;
mod output;
mod perf;
#[cfg(unix)]
mod processes;
mod queue;
mod records;
mod serve;
mod shards;
mod shell;
mod stop;
mod transfer;
mod watch;

use std::process::ExitCode;

use anyhow::Result;

use crate::args::{Cli, ClientCommand, Command};
use crate::exit::Quietly;
use crate::options::Connection;
use crate::output::{Output, tell};
use crate::stop::Stop;

fn main() -> ExitCode {
    let Err(error) = start() else { return ExitCode::SUCCESS };
    #[cfg(unix)]
    if error.is::<exit::CtrlC>() {
        // A script that runs this program stops only if the signal itself has ended that.
        let _ = signal_hook::low_level::emulate_default_handler(stop::SIGINT);
    }
    if let Some(Quietly(status)) = error.downcast_ref() {
        return (*status).into();
    }
    tell("Error", exit::describe(&error));
    exit::status_for(&error).into()
}

fn start() -> Result<()> {
    #[cfg(unix)]
    match std::env::args_os().nth(1).as_ref().and_then(|role| role.to_str()) {
        Some(guarded::GUARD) => return Err(Quietly(guarded::guard()?).into()),
        Some(processes::LAUNCH) => {
            return processes::launch(&Vec::from_iter(std::env::args_os().skip(2)));
        }
        _ => {}
    }
    let (cli, mut runtime) = (args::parse()?, tokio::runtime::Builder::new_multi_thread());
    if !matches!(cli.command, Command::Serve(_) | Command::Perf(_)) {
        runtime.worker_threads(1);
    }
    // The command runs on this thread and the client on the workers, so a reader that holds up
    // stdout holds up no heartbeat.
    let runtime = runtime.enable_all().build()?;
    let outcome = runtime.block_on(run(cli));
    // A read of stdin may still be waiting.
    runtime.shutdown_background();
    outcome
}

async fn run(cli: Cli) -> Result<()> {
    let Cli { command, connection, logs, json } = cli;
    logs.start();
    let (out, stop) = (&mut Output::new(json), &Stop::on_signals()?);
    let outcome = match command {
        Command::Client { command } | Command::Direct(command) => {
            run_client(command, &connection, out, stop).await
        }
        Command::Serve(serve) => serve.run(&connection, out, stop).await,
        Command::Directory(command) => stop.interrupts(command.run(out)).await,
        Command::Doctor => stop.interrupts(doctor::run(&connection, out)).await,
        Command::Health => stop.interrupts(health::run(&connection, out)).await,
        Command::Perf(perf) => perf.run(&connection, out, stop).await,
        Command::Completions { shell } => out.bytes(&args::completions(shell)),
    };
    outcome.and(out.flush())
}

async fn run_client(
    command: ClientCommand,
    connection: &Connection,
    out: &mut Output,
    stop: &Stop,
) -> Result<()> {
    match &command {
        ClientCommand::Records(command) => command.check()?,
        ClientCommand::Queue { command } => command.check()?,
        _ => {}
    }
    let client = &stop.interrupts(logs::hushed(connection.builder()?.connect())).await?;
    let outcome = match command {
        ClientCommand::Records(command) => stop.interrupts(command.run(client, out)).await,
        ClientCommand::Notifications(watch) => watch.run(client, out, stop).await,
        ClientCommand::SequenceUpdates(watch) => stop.ends(watch.run(client, out)).await,
        ClientCommand::Mirror(mirror) => stop.ends(mirror.run(client, out)).await,
        ClientCommand::Lock(lock) => lock.run(client, connection.session_timeout, stop).await,
        ClientCommand::Queue { command } => {
            command.run(client, connection.session_timeout, out, stop).await
        }
        ClientCommand::Export(export) => stop.interrupts(export.run(client, out)).await,
        ClientCommand::Import(import) => import.run(client, stop).await,
        ClientCommand::Copy(copy) => copy.run(client, connection, out, stop).await,
        ClientCommand::Shell => shell::run(client, out, stop).await,
        ClientCommand::Shards => shards::run(client, out),
    };
    client.close().await;
    outcome
}
