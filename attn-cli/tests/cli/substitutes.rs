//! The kernels with another walk or another view of the accumulator, as docs/kernels.md allows.

use std::fs;

use crate::support::{Finish, Scratch, nvcc};

/// A type of the kernels' headers, and one from `substitutes/` to take its place.
struct Substitute {
    definition: &'static str,
    /// The header that chooses the type, from `include/`.
    chooser: &'static str,
    old: &'static str,
    new: &'static str,
}

const SHUFFLED_WALK: Substitute = Substitute {
    definition: include_str!("substitutes/shuffled_walk.cuh"),
    chooser: "attn/core/walk.cuh",
    old: "return RangeWalk<",
    new: "return ShuffledWalk<",
};

const ROW_PER_THREAD: Substitute = Substitute {
    definition: include_str!("substitutes/row_per_thread.cuh"),
    chooser: "attn/kernels/portable_products.cuh",
    old: "= Accumulator<",
    new: "= RowPerThread<",
};

impl Substitute {
    /// Builds one kernel for each of `variants` with it, and checks them against the reference.
    fn passes_selftest(&self, gpu: &str, variants: &[&str]) {
        let lines = variants.iter().enumerate().map(|(i, one)| format!("  v{i}: {{ {one} }}\n"));
        let scratch = Scratch::new(&format!("version: 1\nvariants:\n{}", String::from_iter(lines)));
        let original = xtask::root().join("templates/include").join(self.chooser);
        let original = fs::read_to_string(original).unwrap();
        assert!(original.contains(self.old), "no `{}` in {}", self.old, self.chooser);
        let edited = self.definition.to_owned() + &original.replace(self.old, self.new);
        scratch.write(&format!("first/{}", self.chooser), edited);

        // nvcc looks in the folders in the order of their flags.
        let (nvcc, first) = (nvcc(), scratch.path("first"));
        let script = format!("exec '{}' '-I{}' \"$@\"", nvcc.display(), first.display());
        (scratch.attn_alone(&format!("sim --gpu {gpu} -- attn selftest")))
            .env("NVCC", scratch.script("nvcc", &script))
            .exits(0)
            .prints(&format!("{} passed, 0 failed", variants.len()));
    }
}

#[test]
fn mma_and_portable_kernels_take_their_tiles_in_any_order() {
    SHUFFLED_WALK.passes_selftest(
        "l4",
        &[
            "dtype: f16, head_dim: 32, mask: causal, backward: true",
            "dtype: f16, head_dim: 32, mask: window, layout: paged, split_kv: true",
            "dtype: f16, head_dim: 64, quant: int8_fp8, accum: fp32+fp32",
            "dtype: f32, head_dim: 8, mask: causal, family: portable",
        ],
    );
}

#[test]
fn wgmma_kernels_take_their_tiles_in_any_order() {
    SHUFFLED_WALK.passes_selftest(
        "h100",
        &[
            "dtype: f16, head_dim: 64, mask: causal, family: wgmma",
            "dtype: f16, kv_dtype: e4m3, head_dim: 64, mask: window, layout: varlen, family: wgmma",
            "dtype: e4m3, out_dtype: f16, head_dim: 64, family: wgmma",
        ],
    );
}

#[test]
fn every_option_of_the_scores_works_where_one_thread_holds_a_row() {
    ROW_PER_THREAD.passes_selftest(
        "l4",
        &[
            "dtype: f16, head_dim: 8, family: portable, mask: window, softmax: learnable, \
             softcap: true, bias: true, alibi: true, dropout: true, max_logit: true",
            "dtype: f32, head_dim: 8, family: portable, layout: paged, split_kv: true",
        ],
    );
}
