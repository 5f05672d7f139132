"""Merging two results over disjoint keys."""

from typing import Any, Literal

import torch
from torch import Tensor

from . import _native
from ._autograd import refuse_second_derivative
from ._library import define

_Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


def merge(
    first: tuple[Tensor, Tensor],
    second: tuple[Tensor, Tensor],
    *,
    axes: Literal["bshd", "bhsd", "sbhd"] = "bshd",
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp over all keys, from those over two disjoint sets of them.

    It serves a shared prefix, or keys on several GPUs, and is differentiable. Outputs with three
    axes are packed. Count an attention sink in only one of the two.
    """
    out, lse = _operator(*first, *second, axes)
    return out, lse


def _merge(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, axes: str) -> tuple[Tensor, Tensor]:
    out, lse = _results(a, a_lse)
    _native.merge([a, b, out], [a_lse, b_lse, lse], axes)
    return out, lse


def _results(a: Tensor, a_lse: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.shape), a_lse.new_empty(a_lse.shape)


def _merge_backward(
    d_out: Tensor, d_lse: Tensor, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, axes: str
) -> _Gradients:
    d_a, d_a_lse, d_b, d_b_lse = gradients = _gradients(d_out, d_lse, a, a_lse)
    _native.merge_backward([a, b, d_out, d_a, d_b], [a_lse, b_lse, d_lse, d_a_lse, d_b_lse], axes)
    return gradients


def _gradients(d_out: Tensor, d_lse: Tensor, a: Tensor, a_lse: Tensor, *rest: object) -> _Gradients:
    return *_results(a, a_lse), *_results(a, a_lse)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.axes = inputs[4]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(d_out, d_lse, *ctx.saved_tensors, ctx.axes), None


_PARTS = "Tensor a, Tensor a_lse, Tensor b, Tensor b_lse, str axes"
_operator = define(f"merge({_PARTS}) -> (Tensor, Tensor)", _merge, _results)
_backward = define(
    f"merge_backward(Tensor d_out, Tensor d_lse, {_PARTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _merge_backward,
    _gradients,
)
torch.library.register_autograd(_operator, _differentiate, setup_context=_save)
torch.library.register_autograd(_backward, refuse_second_derivative)
