"""`python -m attn_kernels`, and what a process of its own shows."""

import json
import os
import subprocess
import sys

import torch

CALL = """
import logging, torch, attn_kernels
logging.basicConfig(level=logging.INFO)
x = torch.empty(1, 32, 1, 24, dtype=torch.float16, device="cuda")
attn_kernels.attention(x, x, x)
attn_kernels.flash_attn.flash_attn_func(x, x, x)
"""
ON_HOST = "import attn_kernels.testing; attn_kernels.testing.run_torch_on_host()"


def python(*arguments, folder):
    """With no toolkit and no host compiler to be found, and a cache of its own."""
    environment = {**os.environ, "PATH": "", "ATTN_CACHE_DIR": str(folder / "cache")}
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_doctor_finds_pytorchs_nvrtc_and_the_gpus(tmp_path):
    ran = python("-m", "attn_kernels", "doctor", folder=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    for part in (f"PyTorch {torch.__version__}", "NVRTC", "l4 (simulated)", "rtx5090"):
        assert part in ran.stdout


def test_selftest_checks_the_folders_variants(tmp_path):
    variants = "version: 1\nvariants:\n  small: { dtype: f16, head_dim: 24 }\n"
    (tmp_path / "variants.yaml").write_text(variants)
    ran = python("-m", "attn_kernels", "selftest", folder=tmp_path)
    assert ran.returncode == 0 and "attn_mma_f16_d24" in ran.stdout, ran.stdout + ran.stderr


def test_a_first_use_compiles_with_a_line_in_the_log(tmp_path):
    ran = python("-c", CALL, folder=tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert ran.stderr.count("INFO:attn_kernels:compiled attn_mma_f16_d24") == 1, ran.stderr


def test_a_b200_is_told_once_how_to_get_tcgen05_and_that_is_no_fallback(tmp_path):
    calls = """
import torch, warnings
warnings.simplefilter("error", attn_kernels.FallbackWarning)
x = torch.zeros(1, 32, 1, 64, dtype=torch.float16, device="cuda")
for mask in ("none", "causal"):
    attn_kernels.attention(x, x, x, mask=mask)
"""
    simulated = ("-m", "attn_kernels", "sim", "--torch", "--gpu", "b200", "--", sys.executable)
    ran = python(*simulated, "-c", ON_HOST + calls, folder=tmp_path)
    assert ran.returncode == 0 and ran.stderr.count("[unproved-family]") == 1, ran.stderr


def test_calls_follow_the_tuning_file_of_the_working_folder(tmp_path):
    def with_tuning(*kernels):
        gpu = {"name": "NVIDIA L4", "arch": "sm_89", "kernels": kernels}
        (tmp_path / "attn-tuning.json").write_text(json.dumps({"version": 1, "gpus": [gpu]}))
        return python("-c", ON_HOST + CALL, folder=tmp_path)

    options = {"dtype": "f16", "head_dim": 24}
    choice = {"family": "mma", "tiles": {"forward": "m64n32w4"}}
    shapes = [{"calls": {"pass": "forward", "q_len": 32}, "choice": choice}]
    stale = {"options": {**options, "mask": "causal"}, "sources": "0123"}
    ran = with_tuning({"options": options, "shapes": shapes}, stale)
    assert ran.returncode == 0 and ran.stderr.count("compiled attn_") == 1, ran.stderr
    assert "compiled attn_mma_f16_d24_m64n32w4b2" in ran.stderr
    assert ran.stderr.count("is passed over") == 1

    ran = with_tuning(
        {"options": options, "checks": [{"setup": {"family": "mma"}, "verdict": "failed"}]}
    )
    assert ran.returncode == 0 and "attn_mma_f16_d24" not in ran.stderr, ran.stderr
    assert "where it failed in `attn tune`" in ran.stderr

    ran = with_tuning("a kernel")
    assert ran.returncode == 1 and "attn-tuning.json is damaged" in ran.stderr, ran.stderr
