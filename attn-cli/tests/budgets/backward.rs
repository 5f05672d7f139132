//! The loops of the backward pass.

use attn_spec::Entry::{DKv, DQ, Forward};

use crate::loops;

#[test]
fn the_mma_loops_keep_to_their_figures() {
    let variant = "dtype: bf16, head_dim: [64, 128], backward: true";
    let (both_masks, any_order) = (
        format!("{variant}, mask: [none, causal]"),
        format!("{variant}, mask: causal, deterministic: false"),
    );
    for (variant, entry, count, budgets) in [
        (&both_masks, DQ, 12, [3.3, 2.7]),
        (&both_masks, DKv, 12, [3.3, 2.7]),
        (&any_order, DKv, 6, [3.5, 3.0]),
    ] {
        let found = loops(&[variant], "8.0;8.9;12.0", &[entry]);
        assert_eq!(found.len(), count);
        for (kernel, _, main) in found {
            let (name, tile) = (kernel.name_of(entry), kernel.tile_of(entry).unwrap());
            assert!(
                main.figures()[0] <= budgets[kernel.config.head_dim.qk as usize / 128],
                "{name}"
            );
            let scores = u64::from(tile.rows * tile.keys / tile.threads);
            assert_eq!(main.on_usual_path("MUFU.EX2"), scores, "{name}");
        }
    }
    let every = "dtype: f16, head_dim: [64, 96, 128], mask: window, layout: varlen, softcap: true, alibi: true, bias: true, dropout: true, backward: true";
    assert_eq!(loops(&[every], "8.9", &[Forward, DQ, DKv]).len(), 9);
}

/// ptxas warns if it serialises a product, and `loops` allows no warning.
#[test]
fn the_wgmma_loops_keep_to_their_figures() {
    // For dQ, for dK and dV, and for all three.
    for (dim, budgets) in [
        ("64", [2.2, 2.2, 2.1]),
        ("128", [1.25, 1.5, 1.55]),
        ("192/128", [1.3, 1.55, 1.5]),
        ("256", [1.6, 1.05, 1.05]),
    ] {
        let variant = format!(
            "dtype: bf16, head_dim: {dim}, mask: causal, backward: true, family: wgmma, deterministic: [true, false]"
        );
        let mut found = loops(&[&variant], "9.0a", &[DQ, DKv]);
        found.sort_by_key(|(kernel, ..)| !kernel.config.deterministic);
        assert_eq!(found.len(), 3);
        for (((kernel, _, main), entry), budget) in
            found.into_iter().zip([DQ, DKv, DKv]).zip(budgets)
        {
            let (name, tile) = (kernel.name_of(entry), kernel.tile_of(entry).unwrap());
            // Where the consumers have a loop each, this is the worse of the two.
            let hot = main.hot_of_leanest(128 / tile.rows as usize);
            println!("{name}: hot {hot:.2}");
            assert!(hot <= budget && main.on_usual_path("HGMMA") > 0, "{name}");
            assert!(kernel.config.head_dim.qk > 128 || main.spills_among_products == 0, "{name}");
        }
    }
}

#[test]
fn options_make_no_wgmma_loop_spill() {
    let variant = "dtype: f16, head_dim: [64, 128], mask: window, layout: varlen, softcap: true, softmax: learnable, \
                   backward: true, family: wgmma, deterministic: false";
    let found = loops(&[variant], "9.0a", &[DKv]);
    assert!(found.len() == 2 && found.iter().all(|(.., main)| main.spills_among_products == 0));
}
