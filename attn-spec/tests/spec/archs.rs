use attn_spec::rules::Refusal;
use attn_spec::text::list;
use attn_spec::{ArchList, Architecture, Suffix, Target};

use crate::{plan, select};

fn kept(archs: &str) -> String {
    list(plan(archs, "13.0").archs)
}

#[test]
fn separators_case_order_repeats_and_quote_marks_make_one_plan() {
    for text in [
        "8.0 8.6+PTX",
        "8.0, 8.6+ptx",
        " 8.6+PTX;;8.0;8.0 ",
        "\"8.0;8.6+PTX\"",
        "'8.0 8.6+PTX'",
        "[SM_80,\tsm_86 + Ptx]\n",
        "8.0;8.6;86-virtual",
        "AMPERE",
    ] {
        assert_eq!(plan(text, "13.0"), plan("8.0;8.6+PTX", "13.0"), "{text}");
    }
}

#[test]
fn every_spelling_of_a_number_is_the_same_architecture() {
    for text in ["89", "sm_89", "8.9", "89-real", "SM89", "sm_8.9"] {
        assert_eq!(kept(text), "sm_89", "{text}");
    }
    assert_eq!([kept("Ada"), kept("compute_89")], ["sm_89+PTX"; 2]);
    assert_eq!(kept("90a-real;120F;Ampere+Tegra"), "sm_87, sm_90a, sm_120f");
    assert_eq!(kept("Blackwell"), "sm_100, sm_103, sm_120, sm_121+PTX");
    assert_eq!(kept("12.0f;9.0a;10.0+PTX;8.9"), "sm_89, sm_90a, sm_100+PTX, sm_120f");
}

#[test]
fn all_is_what_the_toolkit_has_and_skips_nothing() {
    assert_eq!(
        kept("All"),
        "sm_80, sm_86, sm_87, sm_89, sm_90, sm_100, sm_103, sm_110, sm_120, sm_121"
    );
    let older = plan("all", "12.4");
    assert_eq!(
        (list(older.archs), older.skipped),
        ("sm_80, sm_86, sm_87, sm_89, sm_90".into(), vec![])
    );
}

#[test]
fn a_wrong_token_is_named_with_a_suggestion() {
    for (token, suggestion) in [
        ("8.6a", "8.6"),
        ("9.0.a", "9.0a"),
        ("Amper", "Ampere"),
        ("9.0f", "9.0"),
        ("8.5", "8.6"),
        ("12", "12.0"),
        ("8.9+PXT", "8.9+PTX"),
    ] {
        let error = format!("8.0;{token}").parse::<ArchList>().unwrap_err().to_string();
        assert!(
            error.contains(&format!("`{token}`"))
                && error.contains(&format!("did you mean `{suggestion}`?")),
            "{error}"
        );
    }
    let error = "x;8.0;y".parse::<ArchList>().unwrap_err().to_string();
    assert!(error.contains("`x`") && error.contains("`y`"), "{error}");
}

#[test]
fn old_and_unknown_architectures_are_skipped_with_a_reason() {
    let preset = plan("5.2 6.0 6.1 7.0 8.0 8.6 9.0+PTX 13.0", "13.0");
    assert_eq!(list(&preset.archs), "sm_80, sm_86, sm_90+PTX");
    assert_eq!(
        list(preset.skipped.iter().map(|skipped| skipped.arch)),
        "sm_52, sm_60, sm_61, sm_70, sm_130"
    );
    assert_eq!((preset.warnings().len(), preset.failure(false)), (5, None));
    assert!(preset.failure(true).unwrap().contains("sm_52 is skipped"));
    assert!(plan("5.2", "13.0").failure(false).unwrap().contains("nothing can be built"));
}

#[test]
fn a_target_that_the_toolkit_lacks_is_skipped_naming_the_first_that_has_it() {
    for (archs, toolkit, first) in
        [("8.9;12.0", "12.4", "12.8"), ("8.9;12.0f", "12.8", "12.9"), ("8.9;11.0", "12.9", "13.0")]
    {
        let plan = plan(archs, toolkit);
        assert_eq!(list(&plan.archs), "sm_89");
        assert!(Refusal::join(&plan.skipped[0].refusals).contains(&format!("needs CUDA {first}")));
    }
    assert_eq!(list(plan("12.0;12.1f", "99.0").archs), "sm_120, sm_121f");
}

#[test]
fn thor_is_renamed_from_cuda_13() {
    assert_eq!([kept("10.1a"), list(plan("10.1a", "12.9").archs)], ["sm_110a", "sm_101a"]);
    assert!(select(&plan("10.1", "12.9"), "11.0", "driver=13.0").is_ok());
}

#[test]
fn adding_an_architecture_leaves_the_others_kernels_alone() {
    let together = plan("8.0;9.0a;12.0", "13.0").kernels();
    for arch in ["8.0", "9.0a", "12.0"] {
        assert!(plan(arch, "13.0").kernels().iter().all(|kernel| together.contains(kernel)));
    }
}

#[test]
fn every_target_serves_its_own_device() {
    for row in Architecture::ALL.iter().filter(|row| row.sm.0 >= 80) {
        for suffix in [Suffix::Plain, Suffix::Family, Suffix::Specific] {
            let Some(toolkit) = row.first_toolkit(suffix) else { continue };
            let plan = plan(&Target { sm: row.sm, suffix }.to_string(), &toolkit.to_string());
            select(
                &plan,
                &row.sm.to_string(),
                &format!("driver={toolkit} shared_limit={}", row.shared_bytes),
            )
            .unwrap();
        }
    }
}

#[test]
fn images_reach_the_devices_that_nvidia_says() {
    let runs = |archs, device| select(&plan(archs, "13.0"), device, "driver=13.0").is_ok();
    for (archs, device) in [
        ("10.0", "10.3"),
        ("10.0f", "10.3"),
        ("12.0f", "12.1"),
        ("9.0+PTX", "12.0"),
        ("8.0", "8.9"),
        ("8.0+PTX", "8.7"),
        ("12.0+PTX", "13.0"),
    ] {
        assert!(runs(archs, device), "{archs} on {device}");
    }
    for (archs, device) in [
        ("10.0a", "10.3"),
        ("12.0a", "12.1"),
        ("9.0a+PTX", "12.0"),
        ("10.0f+PTX", "12.0"),
        ("8.0", "12.0"),
        ("8.0", "8.7"),
        ("8.9+PTX", "8.6"),
    ] {
        assert!(!runs(archs, device), "{archs} on {device}");
    }
}

#[test]
fn the_closest_cubin_wins_and_ptx_comes_last() {
    let plan = plan("8.0+PTX;8.6;8.9;12.0", "13.0");
    let target =
        |device| select(&plan, device, "").unwrap().rsplit_once("sm_").unwrap().1.to_owned();
    assert_eq!(["8.0", "8.6", "8.9", "9.0", "12.1"].map(target), ["80", "86", "89", "80", "120"]);
}

#[test]
fn geometry_comes_from_the_image_and_limits_from_the_device() {
    let plan = plan("8.0+PTX", "13.0");
    assert!(plan.kernels().iter().all(|kernel| {
        Architecture::ALL[1..].iter().all(|row| kernel.tile.shared_bytes <= row.shared_bytes)
    }));
    assert!(
        select(&plan, "12.0", "shared_limit=32768")
            .unwrap_err()
            .contains("the device offers 32768 B")
    );
}

#[test]
fn a_driver_that_is_too_old_is_refused_naming_both_versions() {
    let error = select(&plan("8.0+PTX", "12.8"), "9.0", "driver=12.4").unwrap_err();
    assert!(error.contains("CUDA 12.4 driver") && error.contains("from CUDA 12.8"), "{error}");
    assert!(select(&plan("8.0+PTX", "12.8"), "8.9", "driver=12.4").is_ok());
    let error = select(&plan("8.9", "13.0"), "8.9", "driver=12.8").unwrap_err();
    assert!(error.contains("CUDA 13.0") && error.contains("only 12.8"), "{error}");
}
