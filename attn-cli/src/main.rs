//! The `attn` command.

mod commands;
mod compile;
mod failure;
mod gpu;
mod output;
mod tensor;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use commands::{bench, build, doctor, explain, plan, run, selftest, sim, toolkit};
use failure::Result;

/// Plans, builds, explains, tests and simulates attention kernels.
///
/// The exit status is 0 for success, 1 for a refusal or a failed check, and 2 for bad usage or input.
#[derive(Parser)]
#[command(name = "attn", version)]
struct Arguments {
    /// The kernels that are wanted
    #[arg(long, global = true, value_name = "FILE", default_value = "variants.yaml")]
    variants: PathBuf,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Plan(plan::Arguments),
    Build(build::Arguments),
    Explain(explain::Arguments),
    Run(run::Arguments),
    Sim(sim::Arguments),
    Selftest(selftest::Arguments),
    Bench(bench::Arguments),
    Doctor(doctor::Arguments),
    #[command(subcommand)]
    Toolkit(toolkit::Command),
}

fn main() -> ExitCode {
    let Arguments { variants, command } = Arguments::parse();
    output::log_warnings();
    let outcome: Result = match command {
        Command::Plan(arguments) => plan::run(&variants, &arguments),
        Command::Build(arguments) => build::run(&variants, &arguments),
        Command::Explain(arguments) => explain::run(&variants, &arguments),
        Command::Run(arguments) => run::run(&variants, &arguments),
        Command::Sim(arguments) => sim::run(arguments),
        Command::Selftest(arguments) => selftest::run(&variants, &arguments),
        Command::Bench(arguments) => bench::run(&variants, &arguments),
        Command::Doctor(arguments) => doctor::run(&variants, &arguments),
        Command::Toolkit(command) => toolkit::run(&command),
    };
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
