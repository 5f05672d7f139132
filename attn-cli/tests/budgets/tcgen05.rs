//! The loops of the tcgen05 family, of which each role has its own.

use std::process::Command;

use attn_build::catalogue::Catalogue;
use serde_json::Value;

use crate::main_loop::MainLoop;
use crate::support::{Finish, Scratch};

const VARIANTS: &str = "version: 1\nvariants:
  plain: { family: tcgen05, dtype: bf16, head_dim: 128, mask: causal }
  one_tile: { family: tcgen05, dtype: bf16, head_dim: 64, block_mask: 128 }
  paged: { family: tcgen05, dtype: f16, head_dim: 128, mask: causal, layout: paged }
  packed: { family: tcgen05, dtype: bf16, head_dim: 192/128, mask: window, layout: varlen, max_logit: true }
  fp8: { family: tcgen05, dtype: [e4m3, mxfp8], out_dtype: bf16, head_dim: 128, split_kv: true }
  documents:
    { family: tcgen05, dtype: bf16, head_dim: 128, inputs: { doc: i32 },
      visible: 'doc[batch][query] == doc[batch][key] && key <= query' }
  relative:
    { family: tcgen05, dtype: bf16, head_dim: 128, inputs: { doc: i32, table: f32 },
      visible: 'doc[batch][query] == doc[batch][key] && key <= query',
      score: 'score + table[head][(query - key).abs().min(127)]' }";

/// How many of the `mnemonics` begin with `prefix`.
fn count(mnemonics: &Value, prefix: &str) -> u64 {
    let all = mnemonics.as_object().unwrap().iter();
    all.filter(|(name, _)| name.starts_with(prefix)).filter_map(|(_, count)| count.as_u64()).sum()
}

#[test]
fn every_product_is_native_the_softmax_is_lean_and_no_loop_spills() {
    let scratch = Scratch::new(VARIANTS);
    let nvcc = xtask::tools::pinned_toolkit().unwrap().nvcc;
    let done = scratch.attn("build --archs 10.0 --out out").env("NVCC", nvcc).exits(0);
    assert!(!done.err.contains("warning"), "{}", done.err);
    let manifest = Catalogue::open(&scratch.path("out")).unwrap().manifest;
    let mut checked = 0;
    for kernel in manifest.plan.kernels() {
        let (name, config, keys) = (kernel.name(), kernel.config, kernel.tile.keys);
        let cubin = scratch.path(&format!("out/{name}.cubin"));
        // `setmaxnreg` shares out this many, and would wait for ever with fewer.
        let wanted = if kernel.tile.rows == 256 { 128 } else { 168 };
        let mut dump = Command::new("cuobjdump");
        dump.env("PATH", xtask::tools::path_with_disassemblers().unwrap());
        let usage = dump.arg("-res-usage").arg(&cubin).exits(0);
        usage.prints(&format!("Function {name}:\n  REG:{wanted} "));
        let report = MainLoop::report_on(&cubin);
        let forward = report.as_array().unwrap().iter().find(|one| one["kernel"] == *name).unwrap();
        let loops = forward["loops"].as_array().unwrap();
        assert!(loops.iter().all(|one| one["counts"]["local"] == 0), "{name}");

        // One loop has all the products of a query tile, each over 32 bytes.
        let bytes = config.dtype.bytes();
        let product = if bytes == 1 { "UTCQMMA" } else { "UTCHMMA" };
        let most = |prefix| loops.iter().map(|one| count(&one["mnemonics"], prefix)).max();
        assert_eq!(
            most(product),
            Some(((config.head_dim.qk + keys) * bytes / 32).into()),
            "{name}"
        );
        assert_eq!(most("HMMA"), Some(0), "{name}");

        let is_softmax = |one: &&Value| count(&one["hot_mnemonics"], "MUFU.EX2") == u64::from(keys);
        let hot = loops.iter().filter(is_softmax).filter_map(|one| one["hot"].as_f64());
        let for_each_score = hot.fold(f64::INFINITY, f64::min) / f64::from(keys);
        println!("{name}: {for_each_score:.2} instructions for each score");
        assert!(for_each_score <= 4.7 || config.functions.has_score(), "{name}");
        checked += 1;
    }
    assert_eq!(checked, 8);
}
