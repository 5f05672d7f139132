//! Sharing the file with other runs, other GPUs and other releases.

use std::thread;

use attn_build::tuning::{Check, Verdict};
use attn_spec::{Dtype, Family};

use super::super::store::merge;
use super::*;

#[test]
fn runs_that_write_at_once_lose_nothing() {
    let project = Project::new(L4, DENSE, &[]);
    let (path, config) = (project.path(), |dim: u32| Config::new(Dtype::F16, dim.into()));
    thread::scope(|scope| {
        // Two are cards of one model.
        for (device, dims) in [(L4, 1..11), (L4, 11..21), (H100, 1..21)] {
            let origin =
                Origin { device, toolkit: Version::PINNED_TOOLKIT, sources: "first".into() };
            let mut store = Store::open(Some(&path), origin, false).unwrap();
            scope.spawn(move || {
                for dim in dims {
                    let passed = Check {
                        setup: Setup::of(Family::Mma),
                        verdict: Verdict::Passed,
                        detail: "".into(),
                    };
                    store.put_check(&config(8 * dim), passed).unwrap();
                }
            });
        }
    });
    assert_eq!(Vec::from_iter(project.file().gpus.iter().map(|gpu| gpu.kernels.len())), [20, 20]);
    assert_eq!(std::fs::read_dir(project.folder.path()).unwrap().count(), 1);
}

#[test]
fn an_entry_for_other_sources_is_replaced_and_other_gpus_keep_theirs() {
    let mut project = Project::new(H100, DENSE, &[PREFILL]);
    project.run(Script::even());
    project.device = L4;
    let (first, _) = project.run(Script::even());
    project.sources = "second";
    assert_eq!(project.run(Script::even()).0, first);
    let sources = |gpu: attn_build::tuning::TunedGpu| {
        Vec::from_iter(gpu.kernels.into_iter().flat_map(|one| one.sources))
    };
    assert_eq!(
        Vec::from_iter(project.file().gpus.into_iter().map(sources)),
        [["first"], ["second"]]
    );
}

#[test]
fn shapes_of_later_runs_and_of_merged_files_take_their_part_of_a_range() {
    let ranges = |file: TuningFile| {
        let l4 = file.gpus.into_iter().find(|gpu| gpu.name == L4.model).unwrap();
        let mut all =
            Vec::from_iter(l4.kernels[0].shapes.iter().map(|one| one.calls.q_len.to_string()));
        all.sort();
        all
    };
    let [mut short, long, other] = [(L4, "q_len=256"), (L4, "q_len=1024"), (H100, PREFILL)]
        .map(|(device, shape)| Project::new(device, DENSE, &[shape]));
    [&short, &long, &other].into_iter().for_each(|project| drop(project.run(Script::even())));
    assert_eq!(ranges(short.file()), [">=64, <1025"]);
    let expected = [">=513, <4097", ">=64, <513"];

    merge(&other.path(), &[short.path(), long.path()], false).unwrap();
    assert_eq!(other.file().gpus.len(), 2);
    assert_eq!(ranges(other.file()), expected);
    short.shapes = long.shapes.clone();
    short.run(Script::even());
    assert_eq!(ranges(short.file()), expected);
}

#[test]
fn a_run_afresh_clears_a_failure_written_by_hand_and_other_toolkits_outdated_entries() {
    let mut project = Project::new(L4, DENSE, &[PREFILL]);
    let failed =
        Check { setup: Setup::of(Family::Mma), verdict: Verdict::Failed, detail: "".into() };
    let by_hand = TunedKernel {
        checks: vec![failed],
        ..TunedKernel::new(&Config::new(Dtype::Bf16, 128.into()))
    };
    let (toolkit, sources) = (Some(Version::new(12, 8, 0)), Some("older".into()));
    let mut file = TuningFile::default();
    // Its architecture is mistyped, too.
    file.gpu_mut(L4.model, Sm(80)).kernels =
        vec![by_hand.clone(), TunedKernel { toolkit, sources, ..by_hand }];
    file.write(&project.path()).unwrap();
    for (is_afresh, failures) in [(false, 2), (true, 0)] {
        project.is_afresh = is_afresh;
        project.run(Script::even());
        let gpu = project.file().gpus.remove(0);
        let has_failed = |entry: &&TunedKernel| entry.rules_out(&Setup::of(Family::Mma));
        assert_eq!((gpu.arch, gpu.kernels.iter().filter(has_failed).count()), (L4.sm, failures));
    }
}

#[test]
fn files_that_disagree_on_a_models_architecture_are_not_merged() {
    let [right, wrong] = [L4, Device { sm: Sm(80), ..L4 }].map(|device| {
        let project = Project::new(device, DENSE, &[PREFILL]);
        project.run(Script::even());
        project
    });
    let before = wrong.file();
    let refusal = merge(&wrong.path(), &[right.path()], false).unwrap_err().to_string();
    assert!(refusal.contains("`NVIDIA L4` both sm_80 and sm_89"), "{refusal}");
    assert_eq!(wrong.file(), before);
}
