//! With programs that only conda-forge has: a whole CUDA 12.4, and sccache.

#![cfg(unix)]

#[path = "../support/mod.rs"]
mod support;

use std::path::PathBuf;

use support::{ATTN, Finish, ONE, Scratch, check_cases};

fn cuda_12_4() -> PathBuf {
    xtask::tools::conda("cuda-12.4", &["cuda-version=12.4", "cuda-nvcc-impl"]).unwrap().join("nvcc")
}

#[test]
fn cuda_12_4_builds_what_it_can_and_the_kernels_run_under_its_driver() {
    let nvcc = cuda_12_4();
    let scratch =
        Scratch::new(&std::fs::read_to_string(xtask::root().join("variants.yaml")).unwrap());
    scratch
        .attn("build --out out")
        .env("NVCC", &nvcc)
        .exits(0)
        .says("sm_120 is skipped: sm_120 needs CUDA 12.8");
    for gpu in ["l4", "h100"] {
        scratch
            .attn(&format!("sim --gpu {gpu} --driver 12.0 -- attn selftest --catalogue out"))
            .exits(0)
            .prints(" passed, 0 failed");
    }
    scratch
        .attn("sim --gpu rtx5090 -- attn selftest")
        .env("NVCC", &nvcc)
        .exits(1)
        .says("needs CUDA 12.8");
    for group in ["dense", "backward/varlen_sinks_d80", "quantised/e4m3_to_bf16_splits"] {
        check_cases(ATTN, group, &["--gpu", "l4"]).env("NVCC", &nvcc).exits(0);
    }
}

/// CUDA 12.4 cannot assemble an FP8 MMA into f16, where other libraries compile a trap.
#[test]
fn fp32_fp16_on_an_l4_under_cuda_12_4_falls_back_or_is_a_compile_error() {
    let sage = "sage: { dtype: f16, head_dim: 128, quant: int8_fp8, accum: fp32+fp16";
    let plain = "plain: { dtype: f16, head_dim: 64 }";
    let file = |rest: &str| {
        format!("version: 1\narchs: [sm_89]\nvariants:\n  {plain}\n  {sage}{rest} }}\n")
    };
    let scratch = Scratch::new(&file(", otherwise: [{ accum: fp32+fp32 }]"));
    scratch.attn("build --out out").env("NVCC", cuda_12_4()).exits(0);
    let mut names = scratch.files("out", "cu").into_iter().map(|path| path.display().to_string());
    assert!(!names.any(|name| name.contains("fp32_fp16")));

    scratch.downstream_crate("sage", include_str!("sage.rs"));
    let cargo = |arguments: &str| {
        let mut command = scratch.cargo("", arguments);
        command.env("NVCC", cuda_12_4());
        command
    };
    cargo("build").exits(0).says("falls back to accum=fp32+fp32: FP8 MMA into f16 needs CUDA 12.8");
    let program = xtask::target().join("downstream/debug/sage");
    scratch.attn("sim --gpu l4 --driver 12.4 --").arg(program).exits(0).prints("[3.0, 5.5452]");

    scratch.write("variants.yaml", file(""));
    cargo("check")
        .exits(101)
        .says("needs CUDA 12.8 or later")
        .says("otherwise: [{ accum: fp32+fp32 }]")
        .says("--> src/main.rs");
}

#[test]
fn sccache_serves_a_second_machine_the_first_ones_cubins() {
    let sccache = xtask::tools::conda("sccache", &["sccache"]).unwrap().join("sccache");
    let farm = Scratch::new("");
    let server = [
        ("SCCACHE_DIR", farm.path("store")),
        ("SCCACHE_SERVER_UDS", farm.path("socket")),
        ("SCCACHE_IDLE_TIMEOUT", "60".into()),
    ];
    let cubins = [true, true, false].map(|uses_sccache| {
        let machine = Scratch::new(ONE);
        machine
            .attn_alone("build --out out")
            .envs(server.clone())
            .envs(uses_sccache.then_some(("RUSTC_WRAPPER", &sccache)))
            .exits(0)
            .says("1 compiled");
        std::fs::read(&machine.files("out", "cubin")[0]).unwrap()
    });
    let stats = farm
        .command(&sccache)
        .args(["--show-stats", "--stats-format=json"])
        .envs(server.clone())
        .exits(0)
        .json();
    farm.command(&sccache).arg("--stop-server").envs(server).exits(0);
    assert!(
        stats["stats"]["cache_hits"]["counts"]["CUBIN"] == 1
            && stats["stats"]["cache_misses"]["counts"]["CUBIN"] == 1,
        "{stats}"
    );
    assert!(cubins[0] == cubins[1] && cubins[0] == cubins[2]);
}
