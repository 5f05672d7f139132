//! Running the body of a `#[test]` on a simulated machine.
//!
//! A process finds its driver once, so the test starts its own binary again, for that one test.

use std::env;
use std::process::Command;

use crate::{Machine, Simulation, Stats};

/// Names the machine that this process was started for.
const CHILD: &str = "ATTN_SIM_TEST_MACHINE";

/// What a test's body left behind.
#[derive(Debug)]
pub struct Outcome {
    /// Its standard error, which holds the simulator's reports.
    pub messages: String,
    /// Its counts.
    pub stats: Stats,
}

impl Machine {
    /// The GPUs named in `gpus`, with commas between them, under a CUDA 13.0 driver.
    ///
    /// # Panics
    ///
    /// If a name is unknown.
    pub fn with(gpus: &str) -> Self {
        Self {
            gpus: gpus.split(',').map(|name| name.parse().unwrap()).collect(),
            driver: (13, 0),
            seed: None,
        }
    }

    /// Runs `body` on this machine, in another process. A test may call this for several machines. It
    /// gives the outcome in the test's own process, and `None` in those that it starts.
    ///
    /// # Panics
    ///
    /// If `body` does, or if a kernel faults without the body being told.
    pub fn run_test(self, body: impl FnOnce()) -> Option<Outcome> {
        let identity = format!("{self:?}");
        if let Ok(wanted) = env::var(CHILD) {
            if wanted == identity {
                body();
            }
            return None;
        }
        let thread = std::thread::current();
        let name = thread.name().expect("the test harness names a test's thread after it");
        let simulation = Simulation::new(self).unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args([name, "--exact", "--nocapture"])
            .env(CHILD, &identity)
            .env("RUST_BACKTRACE", "0");
        let output = simulation.apply(&mut command).unwrap().output().unwrap();
        let (printed, messages) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        let stats = simulation.stats().unwrap();
        let passed =
            output.status.success() && printed.contains("ok. 1 passed") && stats.unseen_faults == 0;
        // The child's own summary is left out, so that nobody counts its test twice.
        assert!(
            passed,
            "{} and {} unseen faults on {identity}:\n{messages}",
            output.status, stats.unseen_faults
        );
        Some(Outcome { messages: messages.into_owned(), stats })
    }
}
