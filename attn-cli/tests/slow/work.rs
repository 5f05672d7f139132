//! What real calls cost on tensor cores, against what they need.

use crate::support::{ATTN, Finish, Scratch};

#[test]
fn the_serving_sparse_and_training_workloads_keep_their_budgets() {
    let scratch = Scratch::new("");
    let mut work = scratch.command("python3");
    let done = work.arg(xtask::root().join("tools/work.py")).arg(ATTN).exits(0);
    println!("{}", done.prints("28 passed, 0 failed").out);
}
