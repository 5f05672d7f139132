//! What the command says and does for serving, quantised and training variants.

use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::support::{Finish, Scratch, case, code_blocks};
use crate::tensors::{of_variant, values};

fn with_case(name: &str) -> Scratch {
    let scratch = Scratch::new(&fs::read_to_string(case(name).join("variants.yaml")).unwrap());
    scratch.write("in", fs::read(case(name).join("input.safetensors")).unwrap());
    scratch
}

#[test]
fn each_model_of_the_manual_is_built_as_asked_on_every_architecture() {
    let files = code_blocks("models.md", "yaml");
    assert_eq!(files.len(), 9);
    for file in &files {
        let plan = Scratch::new(file).attn("plan --toolkit 13.0 --json").exits(0).json();
        assert!(plan["archs"].as_array().unwrap().len() == 4, "{file}");
        assert!(
            plan["cells"].as_array().unwrap().iter().all(|cell| cell["status"] == "built"),
            "{file}"
        );
    }
}

#[test]
fn the_manuals_file_for_sage_attention_gives_each_gpu_its_usual_mode() {
    let scratch = Scratch::new(&code_blocks("sageattention.md", "yaml")[0]);
    for (gpu, kernel) in [
        ("a100", "attn_mma_f16_d128_int8_f16_sm_80"),
        ("l4", "attn_mma_f16_d128_int8_fp8_accum_fp32_fp16_sm_89"),
        ("h100", "attn_wgmma_f16_d128_int8_fp8_accum_fp32_fp32"),
    ] {
        let explain = format!("explain --variant sage --gpu {gpu} toolkit=13.0");
        scratch.attn(&explain).exits(0).prints(kernel);
    }
}

#[test]
fn a_t4_is_refused_with_the_remedy_that_then_works() {
    let refused =
        of_variant("dtype: f16, head_dim: 64").attn("plan --archs 7.5 --toolkit 13.0").exits(1);
    refused.says("add `otherwise: [{ family: portable }]`");
    let scratch = of_variant("dtype: f16, head_dim: 64, otherwise: [{ family: portable }]");
    scratch.attn("sim --gpu t4 -- attn selftest").exits(0).prints("ok    attn_portable_");
}

#[test]
fn only_the_listed_pairings_of_quant_and_accum_are_built() {
    let scratch = of_variant(
        "dtype: f16, head_dim: 128, quant: [none, int8_f16, int8_fp8], accum: [fp32, fp16, fp16+fp32, fp32+fp32, fp32+fp16]",
    );
    let plan = scratch.attn("plan --archs 8.9 --toolkit 13.0 --json").exits(0).json();
    let marks: String = plan["cells"]
        .as_array()
        .unwrap()
        .iter()
        .map(|cell| if cell["status"] == "built" { 'x' } else { '.' })
        .collect();
    assert_eq!(marks, ["xxx..", "xxx..", "x..xx"].concat());
}

#[test]
fn the_plan_says_where_fp8_is_emulated_and_hopper_takes_wgmma_instead() {
    for keys in ["dtype: e4m3, out_dtype: bf16", "dtype: f16, quant: int8_fp8, accum: fp32+fp32"] {
        let scratch = of_variant(&format!("{keys}, head_dim: 128"));
        let plan = |flags: &str| {
            scratch.attn(&format!("plan --archs 8.9;9.0;10.0;12.0 --toolkit 13.0{flags}")).exits(0)
        };
        plan("")
            .prints("built (emulated)")
            .says("on sm_100 is built, but FP8 mma.sync is emulated");
        let cells = plan(" --json").json()["cells"].clone();
        assert_eq!(
            [0, 1, 2, 3].map(|index| cells[index]["note"].is_string()),
            [false, false, true, false]
        );
        assert!(cells[1]["kernels"][0].as_str().unwrap().starts_with("attn_wgmma_"));
    }
}

#[test]
fn backward_is_refused_for_pages_and_for_8_bits_with_a_remedy() {
    for (keys, remedy) in [
        ("dtype: f16, layout: paged", "with `layout: varlen`"),
        ("dtype: f16, quant: int8_f16", "leave `quant` out"),
        ("dtype: e4m3, out_dtype: f16", "train in f16 or bf16"),
    ] {
        of_variant(&format!("{keys}, head_dim: 64, backward: true"))
            .attn("plan --archs 8.9 --toolkit 13.0")
            .exits(1)
            .says(remedy);
    }
}

#[test]
fn wide_heads_get_tiles_that_fit_each_device_that_their_image_reaches() {
    let scratch = of_variant("dtype: bf16, head_dim: 512");
    for (archs, gpu) in [("8.0", "a10"), ("9.0+PTX", "rtx5090"), ("9.0", "h100")] {
        scratch.attn(&format!("build --archs {archs} --out out")).exits(0);
        scratch.attn(&format!("sim --gpu {gpu} -- attn selftest --catalogue out")).exits(0);
    }
}

#[test]
fn gradients_have_the_same_bits_in_any_order_of_blocks_and_warps() {
    let scratch = with_case("backward/varlen_sinks_d96");
    let results = [1, 2, 3].map(|seed| {
        scratch.attn(&format!("sim --gpu l4 --seed {seed} -- attn run in --out got")).exits(0);
        fs::read(scratch.path("got")).unwrap()
    });
    assert!(values(&results[0], "d_sinks").iter().all(|&value| value != 0.0));
    assert!(results[0] == results[1] && results[0] == results[2]);
}

#[test]
fn a_page_out_of_range_in_a_file_is_warned_of_and_a_missing_tensor_refused() {
    let scratch = with_case("serving/paged16_d128_decode");
    let whole = fs::read(scratch.path("in")).unwrap();
    let with_table = |table: Option<TensorView>| {
        let mut tensors = SafeTensors::deserialize(&whole).unwrap().tensors();
        tensors.retain(|(name, _)| name != "block_table");
        tensors.extend(table.map(|table| ("block_table".into(), table)));
        scratch.write("in", safetensors::serialize(tensors, None).unwrap());
        scratch.attn("sim --gpu l4 -- attn run in --out got")
    };
    let table = |dtype, shape: [usize; 2]| TensorView::new(dtype, shape.into(), &[0x7f; 140]).ok();
    with_table(None).exits(2).says("`block_table` is missing");
    with_table(table(Dtype::F32, [5, 7])).exits(2).says("must be I32");
    with_table(table(Dtype::I32, [7, 5])).exits(2).says("a row for each sequence");
    with_table(table(Dtype::I32, [5, 7])).exits(0).says("`block_table` is out of range");
    assert!(
        values(&fs::read(scratch.path("got")).unwrap(), "out").iter().any(|value| value.is_nan())
    );
}

#[test]
fn bench_goes_through_decode_backward_and_quantised_workloads() {
    let scratch = Scratch::new(
        &fs::read_to_string(xtask::root().join("tools/gpu-bundle/bench.yaml")).unwrap(),
    );
    scratch
        .attn("sim --gpu rtx5090 -- attn bench --svg chart.svg")
        .exits(1)
        .says("in 57 workloads");
    assert!(!scratch.path("chart.svg").exists());
}
