"""Plays the little of PyTorch that baselines.py uses.

With TORCH_FAILS, the flash back end faults at length 2, hangs at 3, crashes at 4 and refuses 5.
"""

from __future__ import annotations

import os
import signal
import time
from dataclasses import dataclass
from types import SimpleNamespace

from . import nn

__version__ = "mock"
float16, bfloat16 = "float16", "bfloat16"
FAULT = "an illegal memory access was encountered"
faults: list[str] = []


@dataclass
class Tensor:
    length: int
    heads: int

    def transpose(self, *_: int) -> Tensor:
        return self

    def requires_grad_(self, _: bool) -> Tensor:
        return self


def randn(shape: tuple[int, ...], **_: str) -> Tensor:
    synchronize()
    return Tensor(shape[1], shape[2])


def synchronize() -> None:
    """A fault spoils the context for good."""
    if faults:
        raise RuntimeError(faults[0])


def attend(q: Tensor, k: Tensor, *_: Tensor, is_causal: bool, enable_gqa: bool) -> Tensor:
    if q.heads != k.heads and not enable_gqa:
        raise RuntimeError("No available kernel")
    time.sleep(0.02)
    if "TORCH_FAILS" in os.environ and nn.attention.chosen[-1] == "flash":
        if q.length == 2:
            faults.append(FAULT)
        elif q.length == 3:
            time.sleep(1000)
        elif q.length == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        elif q.length == 5:
            raise RuntimeError("No available kernel")
    return q


nn.functional = SimpleNamespace(scaled_dot_product_attention=attend)
autograd = SimpleNamespace(grad=lambda *_, retain_graph: time.sleep(0.05))
cuda = SimpleNamespace(synchronize=synchronize)
backends = SimpleNamespace(cudnn=SimpleNamespace(version=lambda: 9))
