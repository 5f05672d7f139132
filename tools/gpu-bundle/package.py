#!/usr/bin/env python3
"""Check and time the bundle's wheel, beside PyTorch's SDPA and FlexAttention.

Nothing is installed: the wheel is unpacked into a temporary folder. FILE is rewritten after each
result. The calls run in a worker process, so a fault or a hang costs one result, which is named.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import statistics
import sys
import tempfile
import time
import traceback
import zipfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from baselines import Json, Lost, Worker, median_milliseconds, positive, write_whole

CONTENDERS = ("attn_kernels", "attn_kernels, not deterministic", "SDPA", "FlexAttention")
OURS, OURS_UNORDERED, SDPA, FLEX = CONTENDERS
# Of the difference from f32, over the norm. One rounding to bf16 gives about 0.002.
MOST_ERROR = 0.01
# Few enough for the driver's queue to hold, so that the host never waits.
QUEUED_CALLS = 200


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    head_dim: int
    causal: bool

    def __str__(self) -> str:
        return f"bf16 {list(self[:4])}{' causal' if self.causal else ''}"


# These are among those of `attn bench`. FlexAttention compiles anew for each, so they are few.
SHAPES = [
    Shape(4, 4096, 16, 128, True),
    Shape(4, 4096, 16, 128, False),
    Shape(1, 16384, 16, 128, True),
    Shape(16, 1024, 32, 64, True),
]
REHEARSED = [Shape(2, 80, 2, 128, True)]


def function(contender: str, shape: Shape, rehearse: bool) -> Callable[..., Any]:
    """The contender, as a function of Q, K and V that are [batch, heads, seq, dim]."""
    import torch
    import torch._functorch.config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    import attn_kernels

    if contender in (OURS, OURS_UNORDERED):
        mask = "causal" if shape.causal else "none"
        options = {"axes": "bhsd", "mask": mask, "deterministic": contender == OURS}
        return functools.partial(attn_kernels.attention, **options)
    if contender == SDPA:
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return functools.partial(sdpa, is_causal=shape.causal)

    def is_visible(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
        return key <= query

    sides = shape.length, shape.length
    blocks = create_block_mask(is_visible, None, None, *sides, "cuda") if shape.causal else None
    # A compiled backward pass may otherwise run only once.
    torch._functorch.config.donated_buffer = False
    # Triton's kernels would take minutes to compile for a rehearsal.
    backend = "aot_eager" if rehearse else "inductor"
    compiled = torch.compile(flex_attention, dynamic=False, backend=backend)
    return functools.partial(compiled, block_mask=blocks)


def error(inputs: list[Any], d_out: Any, results: list[Any], causal: bool) -> float:
    """The worst error among the output and the gradients, in the last sequence's last head."""
    import torch

    q, k, v = (tensor[-1, -1].detach().float().requires_grad_() for tensor in inputs)
    scores = q @ k.T / math.sqrt(q.shape[1])
    if causal:
        scores = scores + torch.full_like(scores, -math.inf).triu(1)
    out = scores.softmax(1) @ v
    exact = [out.detach(), *torch.autograd.grad(out, (q, k, v), d_out[-1, -1].float())]
    pairs = zip(results, exact, strict=True)
    errors = [(got[-1, -1].detach() - want).norm() / want.norm() for got, want in pairs]
    return float(torch.stack(errors).max())


def host_microseconds(call: Callable[[], object], calls: int) -> float:
    """What a call costs before it returns: the median of five samples."""
    import torch

    def sample() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return 1e6 * (time.perf_counter() - start) / calls

    return statistics.median(sample() for _ in range(5))


def measure(contender: str, shape: Shape, rehearse: bool) -> Json:
    import torch

    attend = function(contender, shape, rehearse)
    torch.manual_seed(0)
    *inputs, d_out = (
        torch.randn(shape[:4], dtype=torch.bfloat16, device="cuda").transpose(1, 2)
        for _ in range(4)
    )
    out = attend(*(tensor.requires_grad_() for tensor in inputs))
    backward = functools.partial(torch.autograd.grad, out, inputs, d_out, retain_graph=True)
    found = {"error": error(inputs, d_out, [out, *backward()], shape.causal)}
    times = {
        "forward_milliseconds": median_milliseconds(lambda: attend(*inputs)),
        "backward_milliseconds": median_milliseconds(backward),
    }
    # FlexAttention would compile again for this shape.
    if contender != FLEX:
        token = d_out[:1, :1, :1]
        attend(token, token, token)
        calls = 1 if rehearse else QUEUED_CALLS
        times["host_microseconds"] = host_microseconds(lambda: attend(token, token, token), calls)
    return found if rehearse else found | times


def serve(connection: Connection, rehearse: bool) -> None:
    """The worker. It says which PyTorch it has, and then answers each request with its figures."""
    try:
        import torch

        if rehearse:
            from attn_kernels.testing import run_torch_on_host

            run_torch_on_host()
        connection.send(f"PyTorch {torch.__version__}")
        while True:
            contender, shape = connection.recv()
            connection.send(measure(contender, shape, rehearse))
    except EOFError:
        pass
    except Exception as problem:
        traceback.print_exc()
        connection.send(Lost(f"{type(problem).__name__}: {problem}".partition("\n")[0]))


def compare(path: Path, rehearse: bool, timeout: float) -> int:
    """Writes each contender's figures for each shape, and counts the failures."""
    worker: Worker | None = None
    results: list[Json] = []
    for shape in REHEARSED if rehearse else SHAPES:
        for contender in CONTENDERS:
            worker = worker or Worker(functools.partial(serve, rehearse=rehearse))
            document = {"baseline": worker.version, "results": results}
            try:
                worker.connection.send((contender, shape))
                found = worker.receive(timeout)
                if not found["error"] <= MOST_ERROR:
                    found = {"problem": f"its error is {found['error']:.2g}, of {MOST_ERROR}"}
            except Lost as loss:
                worker, found = None, {"problem": str(loss)}
            results.append({"contender": contender, **shape._asdict(), **found})
            write_whole(path, json.dumps(document, indent=2))
            verdict = "FAIL" if "problem" in found else "ok"
            detail = found.get("problem") or f"error {found['error']:.2g}"
            print(f"{verdict:4}  {contender}  {shape}  {detail}", flush=True)
    if worker:
        worker.dismiss()
    failures = sum("problem" in result for result in results)
    print(f"{len(results) - failures} passed, {failures} failed")
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "--timeout", type=positive, default=60, help="the seconds that one result may take (60)"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="use a small shape in the simulator; keep no times"
    )
    arguments = parser.parse_args()
    wheels = list(Path(__file__).parent.glob("attn_kernels-*.whl"))
    if len(wheels) != 1:
        sys.exit(f"error: there are {len(wheels)} wheels beside this script; make the bundle again")
    try:
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheels[0]) as wheel:
            wheel.extractall(folder)
            sys.path.insert(0, folder)
            return int(compare(arguments.file, arguments.rehearse, arguments.timeout) > 0)
    except (Lost, OSError, zipfile.BadZipFile) as problem:
        sys.exit(f"error: cannot go on timing the wheel: {problem}")


if __name__ == "__main__":
    sys.exit(main())
