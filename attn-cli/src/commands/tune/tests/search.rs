//! What is tried, in which order, and what is chosen.

use attn_build::tuning::{TunedShape, Verdict};
use attn_spec::text::distinct;
use attn_spec::tuning::{Calls, Pass};
use attn_spec::{Accum, Dtype, Entry, Family};

use super::*;

fn is_retiled(setup: &Setup) -> bool {
    !setup.tiles.is_empty()
}

#[test]
fn the_default_stays_unless_another_wins_by_three_percent_twice() {
    for (first, second, is_chosen) in
        [(0.969, 0.969, true), (0.971, 0.5, false), (0.5, 0.971, false), (1.2, 0.5, false)]
    {
        let project = Project::new(L4, DENSE, &[PREFILL]);
        project.run(Script::timing(&|setup, heat| match (is_unpacked(setup), heat) {
            (true, _) if is_retiled(setup) => 8.0,
            (true, Heat::First) => 4.0 * first,
            (true, _) => 4.0 * second,
            _ => 4.0,
        }));
        let expected = is_chosen.then(|| "mma, pack_heads false".into());
        assert_eq!(project.choice(), expected, "{first} and {second}");
        let kept = if is_chosen { 4.0 * second } else { 4.0 };
        assert_eq!(project.entry().shapes[0].seconds(), Some([4.0, kept]));
    }
}

#[test]
fn gains_that_are_each_too_small_add_up_along_the_descent() {
    let project = Project::new(L4, DENSE, &[PREFILL]);
    let gain = |has_it| if has_it { 0.98 } else { 1.0 };
    let (steps, tally) =
        project.run(Script::timing(&|setup, _| gain(is_unpacked(setup)) * gain(is_retiled(setup))));
    let choice = project.entry().shapes[0].choice.clone().unwrap();
    assert!(is_unpacked(&choice) && choice.tiles.contains_key(&Entry::Forward), "{choice}");
    assert_eq!(tally, Tally { passed: 1, timed: 1, ..Tally::default() });
    // Each is checked before it is timed, and the winner on the large cases too.
    for (at, step) in steps.iter().enumerate().filter(|(_, step)| matches!(step, Step::Time(..))) {
        assert!(
            steps[..at]
                .iter()
                .any(|one| matches!(one, Step::Check(_, setup, _) if setup == step.setup()))
        );
    }
    let in_full = steps.iter().filter(|step| matches!(step, Step::Check(.., Depth::Full)));
    assert_eq!(Vec::from_iter(in_full.map(Step::setup)), [&Setup::of(Family::Mma), &choice]);
    assert_eq!(project.entry().shapes[0].measured.as_ref().unwrap().pytorch["flash"], 2.0);
    assert!(project.file().gpus[0].rates.is_some());
}

#[test]
fn all_kernels_get_their_verdict_and_their_time_before_any_is_searched() {
    let two = "{ dtype: [f16, bf16], head_dim: 128, layout: paged, split_kv: true }";
    let (steps, _) = Project::new(L4, two, &[DECODE, PREFILL]).run(Script::even());
    let stage = |step: &Step| match (step, step.setup()) {
        (Step::Check(..), setup) if setup.is_plain() => "verdict",
        (_, setup) if setup.is_plain() => "default",
        (_, setup) if is_retiled(setup) => "tile",
        (_, setup) if is_unpacked(setup) => "packing",
        _ => "split",
    };
    let mut stages = Vec::from_iter(steps.iter().map(stage));
    stages.dedup();
    assert_eq!(stages, ["verdict", "default", "split", "packing", "tile"]);
}

#[test]
fn a_shape_is_only_timed_in_setups_that_it_can_feel() {
    let tried = |variant, shape| {
        let (steps, _) = Project::new(L4, variant, &[shape]).run(Script::even());
        let words = |step: &Step| Some(step.setup().to_string().split(' ').nth(1)?.to_owned());
        distinct(steps.iter().filter_map(words))
    };
    assert_eq!(tried(PAGED, DECODE), ["split_keys", "most_splits", "decode_rows", "decode"]);
    assert_eq!(tried(PAGED, "batch=16,q_len=4096,kv_heads=8"), ["pack_heads", "forward"]);
    assert_eq!(tried(DENSE, "q_len=4096"), ["forward"]);
    let trained = "{ dtype: bf16, head_dim: 64, backward: true }";
    assert_eq!(
        tried(trained, "q_len=1024,kv_heads=1,pass=backward"),
        ["d_kv", "d_q", "head_splits"]
    );
    assert_eq!(
        tried(
            "{ dtype: bf16, head_dim: 64, bool_mask: true }\n  two: { dtype: f32, head_dim: 8, family: portable, block_mask: 64 }",
            PREFILL
        ),
        [""; 0]
    );
}

#[test]
fn a_run_that_is_stopped_anywhere_goes_on_to_the_same_file_and_repeats_nothing_finished() {
    let clock = |setup: &Setup, _| match (setup.split.split_keys, is_retiled(setup)) {
        (Some(1024), true) => 0.7,
        (Some(1024), false) => 0.9,
        _ => 1.0,
    };
    let whole = Project::new(L4, PAGED, &[DECODE, "q_len=256,kv_heads=8"]);
    let (all, _) = whole.run(Script::timing(&clock));
    assert!(
        whole.file().gpus[0].kernels[0].shapes.iter().any(|one| one.seconds() == Some([1.0, 0.7]))
    );
    for limit in (1..all.len()).step_by(3) {
        let parts = Project::new(L4, PAGED, &whole.shapes);
        let (before, tally) = parts.run(Script { limit, ..Script::timing(&clock) });
        assert_eq!(before, all[..limit]);
        assert!(tally.what_is_left().contains("run `attn tune` again"), "{limit}: {tally:?}");
        let (after, tally) = parts.run(Script::timing(&clock));
        assert_eq!(tally.what_is_left(), "nothing is left to do");
        // Only a winner that was being confirmed starts again.
        let again = Vec::from_iter(after.iter().filter(|step| before.contains(step)));
        assert!(again.iter().all(|step| clock(step.setup(), Heat::First) < 1.0), "{again:?}");
        assert!(distinct(again.iter().map(|step| step.setup())).len() <= 1, "{again:?}");
        assert_eq!(parts.entry().shapes, whole.entry().shapes, "{limit}");
    }
    assert_eq!(whole.run(Script::timing(&clock)).0, []);
}

#[test]
fn a_candidate_that_is_lost_costs_only_itself_and_only_a_failure_is_held_against_it() {
    let clock = |setup: &Setup, _| {
        if is_unpacked(setup) {
            0.5
        } else if is_retiled(setup) {
            0.9
        } else {
            1.0
        }
    };
    let in_check = |step: &Step| matches!(step, Step::Check(.., Depth::Small));
    let in_full_check = |step: &Step| matches!(step, Step::Check(.., Depth::Full));
    let in_timing = |step: &Step| matches!(step, Step::Time(..));
    for (when, of, kind, verdict) in [
        (&in_check as &dyn Fn(&Step) -> bool, 0, Kind::Failed, Some(Verdict::Failed)),
        (&in_check, 0, Kind::LeftOut, Some(Verdict::LeftOut)),
        (&in_check, 0, Kind::Mishap, None),
        (&in_full_check, 0, Kind::Failed, Some(Verdict::Failed)),
        (&in_timing, 1, Kind::Failed, Some(Verdict::Failed)),
        (&in_timing, 1, Kind::Differs, Some(Verdict::Failed)),
        (&in_timing, 1, Kind::Mishap, Some(Verdict::Passed)),
        // The default fails beside it, and not alone.
        (&in_timing, 0, Kind::Failed, Some(Verdict::Failed)),
    ] {
        let project = Project::new(L4, DENSE, &[PREFILL]);
        let accident =
            |step: &Step, _| (is_unpacked(step.setup()) && when(step)).then_some((of, kind));
        let (_, tally) = project.run(Script { accident: &accident, ..Script::timing(&clock) });
        let entry = project.entry();
        let own = entry.checks.iter().find(|check| is_unpacked(&check.setup));
        assert_eq!(own.map(|check| check.verdict), verdict, "{kind:?}");
        assert_eq!(entry.shapes[0].seconds(), Some([1.0, 0.9]), "{kind:?}");
        assert!(tally.verdict().is_ok());
        // The next run tries it again only after a mishap.
        assert_eq!(tally.unfinished, usize::from(kind == Kind::Mishap));
        project.run(Script::timing(&clock));
        assert_eq!(project.choice().unwrap().contains("pack_heads"), kind == Kind::Mishap);
    }
}

#[test]
fn a_tile_that_faults_under_one_split_is_dropped_under_every_other() {
    // The long shape takes a tile. The short one first stops packing heads, and then that tile faults.
    let mut project = Project::new(L4, DENSE, &[PREFILL]);
    project.run(Script::timing(&|setup, _| if setup.tiles.is_empty() { 1.0 } else { 0.8 }));
    let tiles = project.entry().shapes[0].choice.clone().unwrap().tiles;
    project.shapes.push("q_len=100,kv_heads=8");
    let accident = |step: &Step, contenders: usize| {
        (is_unpacked(step.setup()) && step.setup().tiles == tiles)
            .then_some((contenders - 1, Kind::Failed))
    };
    let clock = |setup: &Setup, _| if is_unpacked(setup) { 0.9 } else { 1.0 };
    project.run(Script { accident: &accident, ..Script::timing(&clock) });
    let entry = project.entry();
    assert!(entry.checks.iter().any(|check| check.verdict == Verdict::Failed));
    assert!(entry.shapes.iter().flat_map(|one| &one.choice).all(|choice| choice.tiles != tiles));
}

#[test]
fn a_winner_that_harms_a_ragged_batch_is_not_chosen() {
    for (on_ragged, is_chosen) in [(1.02, true), (1.04, false)] {
        let project = Project::new(L4, PAGED, &[DECODE]);
        let (_, tally) =
            project.run(Script::timing(&|setup, heat| match setup.split.most_splits {
                Some(1) if heat == Heat::Varied => on_ragged,
                Some(1) => 0.8,
                _ => 1.0,
            }));
        assert_eq!(
            (project.choice(), tally.unfinished),
            (is_chosen.then(|| "mma, most_splits 1".into()), 0)
        );
    }
}

#[test]
fn the_default_is_what_dispatch_takes_and_the_other_family_takes_over_when_that_fails() {
    let mut project = Project::new(H100, DENSE, &[PREFILL, DECODE]);
    let defaults = |project: &Project| {
        let default =
            |one: TunedShape| one.measured.map(|it| (it.shape.q_len, it.default.setup.family));
        BTreeMap::from_iter(project.entry().shapes.into_iter().filter_map(default))
    };
    // It passes its check, and faults at full size, beside a candidate and then alone.
    let accident = |step: &Step, contenders| match step {
        Step::Time(_, setup, shape, Heat::First) if shape.q_len > 1 => {
            (setup.family == Family::Wgmma || contenders == 2 && setup.is_plain())
                .then_some((0, Kind::Failed))
        }
        _ => None,
    };
    let (_, tally) = project.run(Script { accident: &accident, ..Script::even() });
    assert_eq!(defaults(&project), [(1, Family::Mma), (2048, Family::Mma)].into());
    assert_eq!((tally.passed, tally.failed.len(), tally.unfinished), (1, 1, 0));
    assert!(tally.verdict().unwrap_err().to_string().contains("on wgmma: for batch=2,q_len=2048"));
    let (steps, tally) = project.run(Script::even());
    assert!(steps.is_empty() && tally.verdict().is_err());

    project.is_afresh = true;
    assert!(project.run(Script::even()).1.verdict().is_ok());
    assert_eq!(defaults(&project), [(1, Family::Mma), (2048, Family::Wgmma)].into());
}

#[test]
fn the_declared_fallback_of_a_kernel_that_fails_is_checked_and_tuned() {
    let sage = "{ dtype: f16, head_dim: 128, quant: int8_fp8, accum: fp32+fp16, otherwise: [{ quant: int8_f16, accum: fp32 }] }";
    let project = Project::new(L4, sage, &[PREFILL]);
    project.run(Script::even());
    assert_eq!(project.file().gpus[0].kernels.len(), 1);

    let project = Project::new(L4, sage, &[PREFILL]);
    let accident = |step: &Step, _| {
        matches!(step, Step::Check(config, ..) if config.accum != Accum::Fp32)
            .then_some((0, Kind::Failed))
    };
    let (_, tally) = project.run(Script { accident: &accident, ..Script::even() });
    assert_eq!((tally.passed, tally.failed.len(), tally.timed), (1, 1, 1));
    let kernels = project.file().gpus.remove(0).kernels;
    assert_eq!(
        Vec::from_iter(
            kernels.iter().map(|one| (one.options["quant"].as_str().unwrap(), one.shapes.len()))
        ),
        [("int8_fp8", 0), ("int8_f16", 1)]
    );
}

#[test]
fn a_default_that_could_not_be_checked_fails_the_run_and_is_not_refused() {
    for kind in [Kind::LeftOut, Kind::Mishap] {
        let project = Project::new(L4, DENSE, &[PREFILL]);
        let (steps, tally) =
            project.run(Script { accident: &|_, _| Some((0, kind)), ..Script::even() });
        assert!(steps.len() == 1 && tally.failed.is_empty() && tally.verdict().is_err());
        assert_eq!(
            project.run(Script::even()).1,
            Tally { passed: 1, timed: 1, ..Tally::default() }
        );
    }
}

#[test]
fn a_choice_of_attns_own_is_the_default_and_a_plain_winner_is_written_down() {
    let mut project = Project::new(L4, DENSE, &[PREFILL]);
    let mut unpacked = Setup::of(Family::Mma);
    unpacked.split.pack_heads = Some(false);
    let shape = TunedShape {
        calls: Calls::all(Pass::Forward),
        choice: Some(unpacked.clone()),
        measured: None,
    };
    let entry = TunedKernel {
        shapes: vec![shape],
        ..TunedKernel::new(&Config::new(Dtype::Bf16, 128.into()))
    };
    project.shipped.gpu_mut(L4.model, L4.sm).kernels.push(entry);
    project.run(Script::timing(&|setup, _| if setup.is_plain() { 0.9 } else { 1.0 }));
    assert_eq!(project.entry().shapes[0].measured.as_ref().unwrap().default.setup, unpacked);
    assert_eq!(project.choice().unwrap(), "mma");
}
