use attn_spec::{Key, Plan, Status, Variants, Version};

use crate::{guard, plan_with, select, variant};

fn statuses(plan: &Plan) -> Vec<Status> {
    plan.cells.iter().map(|cell| cell.status()).collect()
}

#[test]
fn the_first_allowed_fallback_is_built_with_one_warning_and_passes_strict() {
    let wanted = variant(
        "dtype=f16 head_dim=128 family=wgmma",
        &["accum=fp32+fp32", "family=mma", "family=auto"],
    );
    let plan = plan_with(wanted, vec![], "8.0;8.9", "13.0");
    assert_eq!(
        (statuses(&plan), plan.kernels().len(), plan.failure(true)),
        (vec![Status::Fallback; 2], 2, None)
    );
    assert!(
        plan.warnings().iter().all(
            |warning| warning.contains("falls back to family=mma: wgmma exists only on sm_90a")
        )
    );
    assert_eq!(select(&plan, "8.9", "").unwrap(), "attn_mma_f16_d128_sm_89");
}

#[test]
fn a_fallback_that_is_not_needed_is_not_built() {
    let plan = plan_with(
        variant("dtype=f16 head_dim=128", &["family=mma"]),
        vec![guard("long", "kv_len:>=4096")],
        "8.9",
        "13.0",
    );
    assert_eq!(
        (statuses(&plan), plan.kernels().len(), plan.warnings()),
        (vec![Status::Built], 1, vec![])
    );
}

#[test]
fn both_are_built_where_the_verdict_waits_for_the_call() {
    let guards = vec![guard("long", "family:wgmma kv_len:>=4096")];
    let plan = plan_with(
        variant("dtype=f16 head_dim=128 family=wgmma", &["family=mma"]),
        guards,
        "9.0",
        "13.0",
    );
    assert_eq!((statuses(&plan), plan.kernels().len()), (vec![Status::Built], 2));
    assert!(select(&plan, "9.0", "kv_len=4095").unwrap().ends_with("sm_90a"));
    assert_eq!(select(&plan, "9.0", "kv_len=4096").unwrap(), "attn_mma_f16_d128_sm_90");
}

#[test]
fn a_refused_cell_fails_only_a_strict_build() {
    let plan = plan_with(
        variant("dtype=f16 head_dim=128 family=mma", &["family=wgmma"]),
        vec![],
        "7.5;8.0",
        "13.0",
    );
    assert_eq!(
        (statuses(&plan), plan.failure(false)),
        (vec![Status::Refused, Status::Built], None)
    );
    let failure = plan.failure(true).unwrap();
    assert!(
        failure.contains("mma-needs-sm80")
            && failure.contains("With family=wgmma, wgmma exists only"),
        "{failure}"
    );
}

#[test]
fn a_guard_waits_for_the_facts_that_it_needs_and_keeps_its_own_words() {
    let guards = vec![guard("long", "arch:12.0 driver:<13.0 kv_len:>=4096")];
    let plan = plan_with(variant("dtype=f16 head_dim=128", &[]), guards, "8.9;12.0", "12.8");
    assert_eq!(statuses(&plan), [Status::Built; 2]);
    assert!(
        select(&plan, "12.0", "driver=12.8 kv_len=4096")
            .unwrap_err()
            .contains("{arch} is bad; remedy: avoid it [long]")
    );
    for (device, known) in [
        ("12.0", "driver=12.8 kv_len=4095"),
        ("12.0", "driver=13.0 kv_len=4096"),
        ("8.9", "driver=12.8 kv_len=4096"),
    ] {
        select(&plan, device, known).unwrap();
    }
}

#[test]
fn a_guard_on_an_architecture_is_not_escaped_through_an_older_image() {
    let plan = plan_with(
        variant("dtype=f16 head_dim=128", &[]),
        vec![guard("bad", "arch:8.9")],
        "8.0;8.9",
        "13.0",
    );
    assert_eq!(statuses(&plan), [Status::Built, Status::Refused]);
    assert!(select(&plan, "8.9", "").is_err() && select(&plan, "8.6", "").is_ok());
}

#[test]
fn a_variant_is_planned_only_for_its_own_architectures() {
    let wanted = attn_spec::Variant {
        archs: Some(vec!["9.0".parse().unwrap()]),
        ..variant("dtype=f16 head_dim=64", &[])
    };
    assert_eq!(plan_with(wanted.clone(), vec![], "8.0;9.0a", "13.0").cells.len(), 1);
    assert!(
        plan_with(wanted, vec![], "8.0", "13.0")
            .failure(false)
            .unwrap()
            .contains("no variant's `archs`")
    );
}

#[test]
fn too_many_cells_are_refused_before_they_are_listed() {
    let mut wanted = variant("dtype=f16,bf16 head_dim=1", &[]);
    wanted.axes[1].1 =
        (1..=5001).map(|dim| Key::HeadDim.parse(&dim.to_string()).unwrap()).collect();
    let variants = Variants { variants: vec![wanted], ..Variants::default() };
    assert!(
        Plan::new(&variants, &"8.0".parse().unwrap(), Version::PINNED_TOOLKIT)
            .unwrap_err()
            .contains("10002 cells")
    );
}
