#!/usr/bin/env python3
"""Add the timings of PyTorch's flash and cuDNN back ends to the output of `attn bench --json`.

Usage: baselines.py FILE. The file is rewritten. Shapes, layout, data and method are those of
`attn bench`: contiguous [batch, seq, heads, dim], Gaussian values, the median of five samples.
An 8-bit kernel is held against bf16.
"""

from __future__ import annotations

import functools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
SAMPLE_SECONDS = 0.04


def seconds_per_call(call: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


@functools.cache
def milliseconds(
    backend: str, dtype: str, shape: tuple[int, ...], causal: bool, backward: bool
) -> float | None:
    """The time of one pass, or None if the back end does not take it."""
    q, k, v, d_out = (
        torch.randn(shape, dtype=DTYPES[dtype], device="cuda").transpose(1, 2) for _ in range(4)
    )
    inputs = [tensor.requires_grad_(backward) for tensor in (q, k, v)]

    def forward() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal)

    try:
        with sdpa_kernel(BACKENDS[backend]):
            out = forward()

            def call() -> object:
                if backward:
                    return torch.autograd.grad(out, inputs, d_out, retain_graph=True)
                return forward()

            call()
            calls = min(max(math.ceil(SAMPLE_SECONDS / seconds_per_call(call, 3)), 2), 2000)
            return 1e3 * statistics.median(seconds_per_call(call, calls) for _ in range(5))
    except RuntimeError as error:
        print(f"{backend} does not take {dtype} {shape}: {error}", file=sys.stderr)
        return None


def main() -> None:
    path = Path(sys.argv[1])
    document = json.loads(path.read_text(encoding="utf-8"))
    document["baseline"] = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    for result in document["results"]:
        # Decoding is held against a copy, and PyTorch has no pages.
        if result["layout"] != "dense" or result["pass"] == "decode":
            continue
        dtype = result["dtype"] if result["dtype"] in DTYPES else "bf16"
        shape = tuple(result[key] for key in ("batch", "length", "heads", "head_dim"))
        for backend in BACKENDS:
            # With as many queries as keys, the two causal masks are the same.
            causal, backward = result["mask"] != "none", result["pass"] == "backward"
            timing = milliseconds(backend, dtype, shape, causal, backward)
            result[f"{backend}_milliseconds"] = timing
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(document, indent=2), encoding="utf-8")
    partial.replace(path)
    print(document["baseline"])


if __name__ == "__main__":
    main()
