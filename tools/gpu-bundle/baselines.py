#!/usr/bin/env python3
"""Add the timings of PyTorch's flash and cuDNN back ends to the output of `attn bench --json`.

FILE is rewritten after each timing. PyTorch runs in a worker process, so a fault or a hang costs
one timing, which is named. Shapes, layout, data and method are those of `attn bench`: contiguous
[batch, seq, heads, dim], Gaussian values, the median of five samples. An 8-bit kernel is held
against bf16, and a varlen or paged one against the dense call of the same lengths. Both modes of
the backward pass are held against PyTorch's default, which is not deterministic.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]
BACKENDS = {"flash": "FLASH_ATTENTION", "cudnn": "CUDNN_ATTENTION"}
DTYPES = {"f16": "float16", "bf16": "bfloat16"}
SAMPLE_SECONDS = 0.04
# Importing PyTorch from a cold disk is slow.
SECONDS_TO_START = 120
SECONDS_TO_END = 10


class Baseline(NamedTuple):
    """One call of one back end."""

    backend: str
    dtype: str
    shape: tuple[int, ...]
    causal: bool
    backward: bool
    # The heads of the bias, if there is one.
    bias_heads: int
    kv_heads: int

    def __str__(self) -> str:
        mask = "causal " if self.causal else ""
        direction = "backward" if self.backward else "forward"
        bias = f" with a bias of {self.bias_heads} heads" if self.bias_heads else ""
        shared = f" on {self.kv_heads} KV head" if self.kv_heads != self.shape[2] else ""
        return f"{self.backend}  {self.dtype} {list(self.shape)}{shared} {mask}{direction}{bias}"


class Lost(Exception):
    """The worker faulted or hung, and has been ended."""


def workload_of(result: Json) -> str:
    """Files of earlier releases have only uniform batches, and do not say so."""
    return str(result.get("workload", "uniform"))


def baseline_for(result: Json, backend: str) -> Baseline | None:
    """The call that one of `attn bench`'s results is held against."""
    kind = workload_of(result)
    # With as many queries as keys, the two causal masks and the widest window are the same.
    causal = result["mask"] != "none"
    bias_heads = (result["heads"] if kind == "bias" else 1) if result.get("bias") else 0
    # Decoding is held against a copy, and flash has one head dim.
    if result["pass"] == "decode" or "/" in str(result["head_dim"]):
        return None
    # SDPA has no ragged batch and no window, and takes a bias only without `is_causal`.
    if kind not in ("uniform", "bias", "mqa") or (causal and bias_heads):
        return None
    backward = result["pass"] == "backward"
    # Neither back end gives a bias its gradient.
    if backward and result.get("bias_grad"):
        return None
    dtype = result["dtype"] if result["dtype"] in DTYPES else "bf16"
    shape = tuple(result[key] for key in ("batch", "length", "heads", "head_dim"))
    kv_heads = result.get("kv_heads") or result["heads"]
    return Baseline(backend, dtype, shape, causal, backward, bias_heads, kv_heads)


def median_milliseconds(call: Callable[[], object]) -> float:
    """The time that `call` takes on the GPU."""
    import torch

    def seconds_per_call(calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    call()
    calls = min(max(math.ceil(SAMPLE_SECONDS / seconds_per_call(3)), 2), 2000)
    return 1e3 * statistics.median(seconds_per_call(calls) for _ in range(5))


def milliseconds(baseline: Baseline) -> float | None:
    """The time of one pass, or None if the back end does not take it."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    backend, dtype, shape, causal, backward, bias_heads, kv_heads = baseline
    batch, length, heads, head_dim = shape

    def draw(*sizes: int) -> Any:
        return torch.randn(sizes, dtype=getattr(torch, DTYPES[dtype]), device="cuda")

    q, k, v, d_out = (
        draw(batch, length, own, head_dim).transpose(1, 2)
        for own in (heads, kv_heads, kv_heads, heads)
    )
    inputs = [tensor.requires_grad_(backward) for tensor in (q, k, v)]
    bias = [draw(1, bias_heads, length, length)] if bias_heads else []

    def forward() -> object:
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(*inputs, *bias, is_causal=causal, enable_gqa=kv_heads != heads)

    try:
        with sdpa_kernel(getattr(SDPBackend, BACKENDS[backend])):
            out = forward()

            def call() -> object:
                if backward:
                    return torch.autograd.grad(out, inputs, d_out, retain_graph=True)
                return forward()

            return median_milliseconds(call)
    except RuntimeError as error:
        # A fault has spoilt the context, and is raised again here. A refusal has not.
        torch.cuda.synchronize()
        print(f"{baseline} is not taken: {error}", file=sys.stderr)
        return None


def serve(connection: Connection) -> None:
    """The worker. It says which PyTorch it has, and then answers each baseline with its time."""
    try:
        import torch

        connection.send(f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
        while True:
            connection.send(milliseconds(connection.recv()))
    except EOFError:
        pass
    except (ImportError, RuntimeError) as error:
        connection.send(Lost(str(error).partition("\n")[0]))


class Worker:
    def __init__(self, serve: Callable[[Connection], None]) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        self.version: str = self.receive(SECONDS_TO_START)

    def receive(self, seconds: float) -> Any:
        try:
            is_ready = self.connection.poll(seconds)
            hung = Lost(f"it hung, and was ended after {seconds:g} s")
            answer = self.connection.recv() if is_ready else hung
        except (EOFError, OSError):
            self.process.join(SECONDS_TO_END)
            answer = Lost(f"its process ended with status {self.process.exitcode}")
        if isinstance(answer, Lost):
            self.end()
            raise answer
        return answer

    def dismiss(self) -> None:
        """Lets it tidy up first."""
        self.connection.close()
        self.process.join(SECONDS_TO_END)
        self.end()

    def end(self) -> None:
        self.process.kill()
        self.process.join(SECONDS_TO_END)


def write_whole(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def positive(text: str) -> float:
    """A number of seconds on the command line."""
    if not 0 < float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and a million seconds")
    return float(text)


def add_baselines(
    path: Path, document: Json, wanted: dict[Baseline, list[Json]], timeout: float
) -> int:
    """Times each baseline for the results that want it, and counts those that were lost."""
    worker: Worker | None = None
    failures = document["baseline_failures"] = []
    for baseline, results in wanted.items():
        worker = worker or Worker(serve)
        document["baseline"] = worker.version
        try:
            worker.connection.send(baseline)
            timing = worker.receive(timeout)
            line = f"----  {baseline}" if timing is None else f"ok    {baseline}  {timing:.3f} ms"
        except Lost as loss:
            worker, timing, line = None, None, f"FAIL  {baseline}  {loss}"
            failures.append({**baseline._asdict(), "problem": str(loss)})
        for result in results:
            result[f"{baseline.backend}_milliseconds"] = timing
        write_whole(path, json.dumps(document, indent=2))
        print(line, flush=True)
    if worker:
        worker.dismiss()
    return len(failures)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "--timeout", type=positive, default=60, help="the seconds that one timing may take (60)"
    )
    arguments = parser.parse_args()
    wanted: dict[Baseline, list[Json]] = {}
    try:
        document = json.loads(arguments.file.read_bytes())
        for result in document["results"]:
            for baseline in filter(None, (baseline_for(result, name) for name in BACKENDS)):
                wanted.setdefault(baseline, []).append(result)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.file} is not the output of `attn bench --json`: {error}")
    try:
        lost = add_baselines(arguments.file, document, wanted, arguments.timeout)
    except (Lost, OSError) as error:
        sys.exit(f"error: cannot go on timing PyTorch: {error}")
    print(f"{document.get('baseline', 'PyTorch')}: {len(wanted)} calls, {lost} failed")
    return int(lost > 0)


if __name__ == "__main__":
    sys.exit(main())
