"""Serving a call that was refused, where a copy of a tensor is all that it takes.

Each remedy answers one of Rust's refusals, and none changes what is computed. So nothing here knows
which head dims, alignments or scales a kernel takes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ._calls import call_for
from ._encode import BETWEEN, Values
from ._errors import InvalidArgument, NeedsPadding, Unsupported

Refusal = (InvalidArgument, NeedsPadding, Unsupported)

# The heads are Q, K and V; then the output; then its gradient, and those of Q, K and V.
_Q, _K, _V, _DQ, _DK = 0, 1, 2, 5, 6
_READ = {"sort_tiles": 3, "forward": 3, "backward": 5}


@dataclass(frozen=True)
class Job:
    """The arguments of a method of the native `Call`."""

    method: Literal["sort_tiles", "forward", "backward"]
    text: str
    heads: list[Tensor]
    scale: float | None
    values: Values
    statistics: Sequence[Tensor | None] | None = None
    # What Q has been multiplied by.
    sign: int = 1

    def run(self) -> Any:
        """Runs it, with as many remedies as it needs."""
        job = self
        while True:
            try:
                result = job._attempt()
                break
            except Refusal as refusal:
                mended = _remedy(job, refusal)
                if mended is None:
                    raise
                job = mended
        first = _READ[self.method]
        for wanted, written in zip(self.heads[first:], job.heads[first:], strict=True):
            if written is not wanted:
                wanted.copy_(written[..., : wanted.shape[-1]])
        if job.sign != 1 and self.method == "backward":
            self.heads[_DQ].mul_(job.sign)
        return result

    def _attempt(self) -> Any:
        method = getattr(call_for(self.text).native, self.method)
        rest = [] if self.statistics is None else [self.statistics]
        return method(self.heads, self.scale, self.values, *rest)

    def tensor(self, name: str) -> Tensor | None:
        return dict(zip(call_for(self.text).tensor_names, self.values[0], strict=False)).get(name)

    def with_tensor(self, old: Tensor, new: Tensor) -> "Job":
        heads = [new if one is old else one for one in self.heads]
        tensors = [new if one is old else one for one in self.values[0]]
        return replace(self, heads=heads, values=(tensors, *self.values[1:]))

    def fresh(self, tensor: Tensor, extra_channels: int = 0) -> Tensor:
        """A contiguous stand-in for `tensor`, with its values unless they are all to be written."""
        *rows, width = tensor.shape
        copy = tensor.new_empty((*rows, width + extra_channels))
        is_written = any(tensor is one for one in self.heads[_READ[self.method] :])
        if not is_written or call_for(self.text).is_packed:
            copy[..., :width] = tensor
            copy[..., width:].zero_()
        return copy


def _remedy(job: Job, refusal: Exception) -> Job | None:
    if isinstance(refusal, NeedsPadding):
        return _padded(job, refusal)
    if isinstance(refusal, Unsupported) and "scale-not-positive" in refusal.rules:
        return _with_positive_scale(job)
    if isinstance(refusal, Unsupported) and "misaligned" in refusal.rules:
        return _realigned(job)
    if isinstance(refusal, InvalidArgument) and str(refusal).startswith("the bias is f"):
        return _with_bias_as_an_input(job)
    return None


def _padded(job: Job, to: NeedsPadding) -> Job:
    """Channels of zeros change no score, and give channels of the output that are dropped."""
    width = job.heads[_Q].shape[-1]
    extra_qk, extra_v = to.qk - width, to.v - job.heads[_V].shape[-1]
    extras = [extra_qk if at in (_Q, _K, _DQ, _DK) else extra_v for at in range(len(job.heads))]
    pairs = zip(job.heads, extras, strict=True)
    heads = [job.fresh(one, extra) if extra else one for one, extra in pairs]
    return replace(job, heads=heads, scale=1 / math.sqrt(width) if job.scale is None else job.scale)


def _with_positive_scale(job: Job) -> Job | None:
    if job.scale is None or job.sign == 0:
        return None
    sign = -1 if job.scale < 0 else 0
    q = job.heads[_Q]
    # PyTorch has no arithmetic in FP8.
    heads = [(q.float() * sign).to(q.dtype), *job.heads[1:]]
    return replace(job, heads=heads, scale=-job.scale if sign else 1.0, sign=sign * job.sign)


def _realigned(job: Job) -> Job | None:
    """Copies the tensor that is aligned worst, if that helps it."""
    k_rope = job.tensor("k_rope")
    worst = min(job.heads + ([] if k_rope is None else [k_rope]), key=_alignment)
    copy = job.fresh(worst)
    return job.with_tensor(worst, copy) if _alignment(copy) > _alignment(worst) else None


def _alignment(tensor: Tensor) -> float:
    """The highest power of two that divides the address of every row."""
    axes = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    strides = [stride * tensor.element_size() for size, stride in axes if size > 1]
    divisor = math.gcd(tensor.data_ptr(), *strides)
    return divisor & -divisor or math.inf


def _with_bias_as_an_input(job: Job) -> Job | None:
    """A score function reads a bias of any dtype, where rounding it to Q's would lose precision."""
    call, bias, (q, k) = call_for(job.text), job.tensor("bias"), job.heads[:2]
    if bias is None or bias.dtype == q.dtype:
        return None
    if q.dtype == torch.float32:
        return job.with_tensor(bias, bias.float())
    items = job.text.split(BETWEEN)
    if call.is_packed or "kv_lens:tensor" in items or any(x.startswith("score=") for x in items):
        return None
    scores = [*call.rows(q), call.rows(k)[-1]]
    shape = [1] * (4 - bias.dim()) + list(bias.shape)
    if any(own not in (1, whole) for own, whole in zip(shape, scores, strict=True)):
        raise InvalidArgument(
            f"the bias is {list(bias.shape)}, and must broadcast to {scores} as "
            "[batch, heads, queries, keys]"
        )
    # An input is contiguous, so what is broadcast must not be written out.
    compact = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]
    compact = compact[(None,) * (4 - bias.dim())]
    names = zip(("batch", "head", "query", "key"), compact.shape, strict=True)
    index = "".join(f"[{name if size > 1 else 0}]" for name, size in names)
    as_input = f"inputs={bias.dtype} added_bias"
    if "bias" in call.learnt:
        # An input has no gradient. Zeros that are added beside it have the one that it would.
        job = job.with_tensor(bias, q.new_zeros(shape[-1]).expand(bias.shape))
        job = replace(job, values=([*job.values[0], compact], *job.values[1:]))
        items.append(as_input)
    else:
        job = job.with_tensor(bias, compact)
        items[items.index("bias:tensor")] = as_input
    return replace(job, text=BETWEEN.join([*items, f"score=score + added_bias{index} as f32"]))
