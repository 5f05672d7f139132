"""`attention`, its backward pass by hand, and sorting a sparse mask's tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._autograd import attend_with_gradients
from ._calls import call_for
from ._encode import BETWEEN, encode
from ._errors import InvalidArgument, Unsupported
from ._library import is_unobserved
from ._operators import attend, attend_backward, attend_into, run_attend, run_attend_into
from ._remedies import Job
from .options import Options, SortedTiles

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LSE, _MAX_LOGIT = f"+lse={BETWEEN}", f"+max_logit={BETWEEN}"
_TRAINING, _D_BIAS = f"for_backward=true{BETWEEN}", f"+d_bias={BETWEEN}"


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    return_max_logit: Literal[False] = False,
    out: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    return_max_logit: Literal[False] = False,
    out: Tensor | None = None,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    return_max_logit: Literal[True],
    out: Tensor | None = None,
    **options: Unpack[Options],
) -> tuple[Tensor, ...]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    return_max_logit: bool = False,
    out: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """softmax(scale Q K^T) V, on the current stream. Its kernel is compiled at first use.

    Args:
        q, k, v: CUDA tensors, [batch, tokens, heads, dim] unless `axes` or `cu_seqlens_q` says
            otherwise. For GQA and MQA, K and V have fewer heads than Q.
        return_lse: Also return each row's log-sum-exp, f32 [batch, heads, queries], or
            [heads, tokens] when packed. It is -inf for a row that sees no key, whose output is 0.
        return_max_logit: Also return the highest logit of each head, f32 [heads], last.
        out: Where to write the output. Such a call has no gradient.
        options: See `Options`.

    Raises:
        InvalidArgument: If the arguments do not fit together.
        Unsupported: If no kernel can serve them on this GPU. The message has a remedy.
    """
    results = attend_with(q, k, v, options, bool(return_lse), bool(return_max_logit), out)
    return tuple(results) if return_lse or return_max_logit else results[0]


def attend_with(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    gives_lse: bool = False,
    gives_max_logit: bool = False,
    out: Tensor | None = None,
) -> list[Tensor]:
    """The output, and the statistics that are asked for."""
    scale, text, values = encode(options)
    tensors, reals, integers = values
    is_training = _needs_gradients(q, k, v, tensors)
    if gives_lse or is_training:
        text += _LSE
    if gives_max_logit:
        text += _MAX_LOGIT
    if out is not None:
        text = _for_writing(out, is_training, options) + text
        write = run_attend_into if is_unobserved(out, q, k, v, *tensors) else attend_into
        results = [out, *write(out, q, k, v, scale, text, tensors, reals, integers)]
    elif is_training:
        results = attend_with_gradients(q, k, v, scale, text + _for_training(options), values)
        if not gives_lse:
            results = results[:1] + results[2:]
    else:
        run = run_attend if is_unobserved(q, k, v, *tensors) else attend
        results = run(q, k, v, scale, text, tensors, reals, integers)
    return results[: 1 + gives_lse + gives_max_logit]


def _needs_gradients(q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor]) -> bool:
    # PyTorch would drop a tangent in silence.
    if getattr(forward_ad, "_current_level", 0) >= 0:
        unpack: Any = forward_ad.unpack_dual
        if any([unpack(one).tangent is not None for one in (q, k, v, *tensors)]):
            raise Unsupported("attn has no forward-mode derivative; use PyTorch's math back end")
    if not torch.is_grad_enabled():
        return False
    for tensor in (q, k, v, *tensors):
        if tensor.requires_grad:
            return True
    return False


def _for_training(options: Options) -> str:
    """The items of the text that a call which needs gradients implies."""
    bias = options.get("bias")
    return _TRAINING + _D_BIAS if isinstance(bias, Tensor) and bias.requires_grad else _TRAINING


def _for_writing(out: Tensor, is_training: bool, options: Options) -> str:
    """Checks a call with `out`, and gives the item of the text that `out` implies."""
    if is_training or (out.requires_grad and torch.is_grad_enabled()):
        raise InvalidArgument(
            "a call with `out` has no gradient, and a tensor requires one; leave `out` out, or "
            "call under torch.no_grad()"
        )
    if options.get("out_order") is not None or options.get("out_dtype") not in (None, out.dtype):
        raise InvalidArgument(
            "`out` has a dtype and strides; leave out `out_dtype` and `out_order`"
        )
    return f"out_dtype={out.dtype}{BETWEEN}"


def attention_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    d_lse: Tensor | None = None,
    bias_grad: bool = False,
    **options: Unpack[Options],
) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k`, `v` and any `sinks`, for an autograd function of your own.

    `out` and `lse` are what `attention` gave for the same options and `for_backward`. If they were
    merged with those over other keys, the result is these keys' share of the gradients.

    Args:
        d_lse: The gradient of `lse`, if the loss depends on it.
        bias_grad: Also return the gradient of `bias`, last. It has the bias's shape and Q's dtype.
    """
    scale, text, values = encode(options)
    is_seeded = options.get("seed") is not None or options.get("dropout_state") is not None
    if options.get("dropout") and not is_seeded:
        raise InvalidArgument(
            "dropout's mask must be the forward pass's; give both passes a `seed` or a "
            "`dropout_state`"
        )
    if bias_grad:
        text += _D_BIAS
    return tuple(attend_backward(d_out, out, lse, None, q, k, v, scale, text, *values, d_lse))


def sort_tiles(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[Options]) -> SortedTiles:
    """Finds the tiles that a sparse mask hides, once for all the layers that share the mask.

    Give the result as `sorted_tiles` to calls with these shapes and options, which also do or do
    not need gradients as this one does. Under `torch.compile`, call it outside the graph.
    """
    scale, text, values = encode(options)
    if _needs_gradients(q, k, v, values[0]):
        text += _for_training(options)
    if call_for(text).needs_seed:
        text += f"seed:integer{BETWEEN}"
        values[2].append(0)
    with torch.no_grad():
        return SortedTiles(*Job("sort_tiles", text, [q, k, v], scale, values).run())
