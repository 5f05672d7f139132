"""Attention's autograd rule."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ._calls import call_for
from ._encode import Values
from ._errors import Unsupported
from ._library import is_unobserved
from ._operators import attend_backward, attend_for_training, run_attend, run_backward


def attend_with_gradients(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, text: str, values: Values
) -> list[Tensor]:
    """What `attend` gives, recorded by autograd."""
    tensors, reals, integers = values
    if is_unobserved(q, k, v, *tensors):
        return list(_Eager.apply(q, k, v, (scale, text, reals, integers), *tensors))
    return list(attend_for_training(q, k, v, scale, text, tensors, reals, integers))


class _Eager(torch.autograd.Function):
    """The operator's rule, in a quarter of the time that it takes through the dispatcher."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, rest: tuple[Any, ...], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = q, k, v, rest[0], rest[1], list(tensors), rest[2], rest[3]
        output = run_attend(*inputs)
        _save(ctx, inputs, output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = _differentiate(ctx, list(d_results))
        return *gradients[:3], None, *gradients[5]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    q, k, v, ctx.scale, ctx.text, tensors, ctx.reals, ctx.integers = inputs
    state = output[-1] if call_for(ctx.text).needs_seed else None
    ctx.save_for_backward(output[0], output[1], state, q, k, v, *tensors)
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_results: list[Tensor | None]) -> tuple[Any, ...]:
    out, lse, state, q, k, v, *tensors = ctx.saved_tensors
    call, (d_out, d_lse) = call_for(ctx.text), d_results[:2]
    for name, is_wanted in zip(call.tensor_names, ctx.wanted, strict=True):
        if is_wanted and name not in call.learnt:
            raise Unsupported(
                f"{name} requires a gradient, and attn gives those of q, k, v, bias and sinks "
                "alone; detach it, or train it with PyTorch's own attention"
            )
    if d_out is None:
        d_out = torch.zeros_like(out)
    is_direct = not torch.is_grad_enabled() and is_unobserved(d_out, d_lse, out, q, k, v, *tensors)
    options = ctx.scale, ctx.text, tensors, ctx.reals, ctx.integers
    run = run_backward if is_direct else attend_backward
    gradients = run(d_out, out, lse, state, q, k, v, *options, d_lse)
    of_options = dict(zip(call.learnt, gradients[3:], strict=True))
    d_tensors = [of_options.get(name) for name in call.tensor_names]
    # PyTorch matches the structure of the arguments, in which only an empty list is a list.
    d_numbers: list[Any] = [None if numbers else [] for numbers in (ctx.reals, ctx.integers)]
    return *gradients[:3], None, None, d_tensors, *d_numbers


def refuse_second_derivative(ctx: Any, *gradients: object) -> NoReturn:
    raise Unsupported("attn has no second derivatives; take them with PyTorch's math back end")


torch.library.register_autograd(attend_for_training, _differentiate, setup_context=_save)
torch.library.register_autograd(attend_backward, refuse_second_derivative)
