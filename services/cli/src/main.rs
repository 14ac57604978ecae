//! The `sandfleet` command: one binary for the server, the agent, the guest and their clients.

mod accepting;
mod allocator;
mod arguments;
mod audit;
mod bench;
mod changes;
mod claiming;
mod client;
mod commands;
mod daemons;
mod dev;
mod dev_file;
mod doctor;
mod egress;
mod ending;
mod events;
mod everywhere;
mod executor;
mod init;
mod logging;
mod manual;
mod mcp;
mod metrics;
mod operator;
mod output;
mod pool;
mod private_file;
mod region;
mod run;
mod sandbox;
mod scope;
mod scrub;
mod secret;
mod signals;
mod simulate;
mod span_export;
mod state_folder;
mod stdio;
mod streaming;
mod target;
mod template;
mod tenant;
mod terminal;
mod token;
mod usage;
mod volume;
mod webhook;
mod worker;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use arguments::Global;
use commands::{Arguments, Command};
use sandbox::SandboxCommand;
use span_export::SpanExport;

/// Where the exit status is a command's own, this one stands for a failure of sandfleet's.
const COULD_NOT_RUN: u8 = 125;

fn main() -> ExitCode {
    allocator::allow_huge_pages();
    // These come before all else, because sandboxes wait for them.
    let served = match std::env::args_os().nth(1) {
        Some(word) if word == "guest" => Some(sandfleet_guest::run().map_err(Into::into)),
        Some(word) if word == "uplink" => Some(sandfleet_agent::run_uplink()),
        Some(word) if word == sandfleet_images::puller::WORD && std::os::unix::process::parent_id() == 1 => {
            Some(sandfleet_images::puller::run(sandfleet_bus::internal::crypto_provider()))
        }
        Some(word) if word == "file-server" => Some(sandfleet_agent::run_file_server()),
        Some(word) if word == "tether" => Some(sandfleet_agent::run_tether()),
        Some(word) if word == "monitor" => Some(sandfleet_agent::run_monitor()),
        _ => None,
    };
    if let Some(outcome) = served {
        return finish(outcome.map(|()| ExitCode::SUCCESS), ExitCode::FAILURE);
    }
    let arguments = Arguments::parse();
    scrub::hide_secret_arguments();
    let failure = match arguments.command {
        Command::Run(_) | Command::Sandbox(SandboxCommand::Exec { .. } | SandboxCommand::Shell { .. }) => {
            COULD_NOT_RUN.into()
        }
        _ => ExitCode::FAILURE,
    };
    let reaped = sandfleet_agent::reap_if_first_process().map_err(anyhow::Error::from);
    finish(reaped.and_then(|code| code.map_or_else(|| start(arguments), Ok)), failure)
}

fn start(arguments: Arguments) -> anyhow::Result<ExitCode> {
    commands::check_scope(&arguments.global, &arguments.command)?;
    let _span_export = match arguments.command {
        Command::Server(_) => prepare_for_long_work(&arguments.global, Some("sandfleet-server"))?,
        Command::Agent(_) => prepare_for_long_work(&arguments.global, Some("sandfleet-agent"))?,
        Command::Executor(_) => prepare_for_long_work(&arguments.global, Some("sandfleet-executor"))?,
        Command::Dev(_) | Command::Bench(_) | Command::Kubernetes(_) => {
            prepare_for_long_work(&arguments.global, None)?
        }
        _ => None,
    };
    let mut builder = match arguments.command {
        Command::Server(_) | Command::Kubernetes(_) => {
            allocator::give_memory_back_soon();
            tokio::runtime::Builder::new_multi_thread()
        }
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(dispatch(arguments));
    // A thread may still be waiting on standard input.
    runtime.shutdown_background();
    outcome
}

async fn dispatch(Arguments { global, command }: Arguments) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(options) => return run::run(&global, options).await,
        Command::Sandbox(command) => return sandbox::run(&global, command).await,
        Command::Doctor(options) => return doctor::run(&global, options).await,
        Command::Operator(command) => return operator::run(&global, command).await,
        Command::Dev(options) => dev::run(&global, options).await?,
        Command::Server(options) => daemons::server(&global, options).await?,
        Command::Agent(options) => daemons::agent(&global, options).await?,
        Command::Worker(command) => worker::run(&global, command).await?,
        Command::Executor(options) => executor::run(&global, options).await?,
        Command::Kubernetes(options) => daemons::kubernetes(&global, options).await?,
        Command::Pool(command) => pool::run(&global, command).await?,
        Command::Region(command) => region::run(&global, command).await?,
        Command::Template(command) => template::run(&global, command).await?,
        Command::Secret(command) => secret::run(&global, command).await?,
        Command::Volume(command) => volume::run(&global, command).await?,
        Command::Token(command) => token::run(&global, command).await?,
        Command::Tenant(command) => tenant::run(&global, command).await?,
        Command::Usage(options) => usage::run(&global, options).await?,
        Command::Webhook(command) => webhook::run(&global, command).await?,
        Command::Audit(options) => audit::run(&global, options).await?,
        Command::Init(options) => init::run(&global, options)?,
        Command::Simulate(options) => simulate::run(&global, options).await?,
        Command::Events(options) => events::run(&global, options).await?,
        Command::Bench(options) => bench::run(&global, options).await?,
        Command::Mcp(options) => mcp::run(&global, options).await?,
        Command::Manual { folder } => manual::write(&folder)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "sandfleet", &mut script);
            output::line(String::from_utf8(script)?)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// `service` names a process that has spans to export.
fn prepare_for_long_work(
    global: &Global,
    service: Option<&'static str>,
) -> anyhow::Result<Option<SpanExport>> {
    let export = service.map_or(Ok(None), SpanExport::from_environment);
    logging::start(global.log_format, export.as_ref().ok().and_then(Option::as_ref).map(SpanExport::tracer))?;
    // The variables may be meant for other programs on the machine, so they never stop a daemon.
    let export =
        export.inspect_err(|error| tracing::warn!("no spans are exported: {error:#}")).ok().flatten();

    // An actor or task that panicked would leave the rest running on half a state.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));

    // Every connection and sandbox takes descriptors, and the usual soft limit is 1,024.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised)?;
    Ok(export)
}

fn finish(outcome: anyhow::Result<ExitCode>, failure: ExitCode) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        // As with `sandfleet events | head`.
        if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return signals::exit_code_for(rustix::process::Signal::PIPE.as_raw());
        }
        if logging::is_json() {
            tracing::error!("{error:#}")
        } else {
            output::note(format_args!("{error:#}"))
        }
        failure
    })
}
