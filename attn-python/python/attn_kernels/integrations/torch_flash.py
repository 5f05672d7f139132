"""attn as an implementation in PyTorch's registry of flash attention.

Once activated, it is the CUDA kernel of the flash operators behind
`scaled_dot_product_attention` and `torch.nn.attention.varlen`. PyTorch still chooses the back end,
and supplies the autograd and fake rules. So the functions here follow the operators' schemas, and
their results have the strides that those rules expect.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import attention as registry

from .. import InvalidArgument, Unsupported, attention, attention_backward
from .._operators import draw
from ..options import Options

__all__ = ["register"]

_Gradients = tuple[Tensor, Tensor, Tensor]


def register() -> None:
    """Makes "attn" a choice for `torch.nn.attention.activate_flash_attention_impl`."""
    if not hasattr(registry, "register_flash_attention_impl"):
        raise Unsupported(
            f"PyTorch {torch.__version__} has no registry of flash attention; upgrade it, or "
            "call attn_kernels.scaled_dot_product_attention"
        )
    registry.register_flash_attention_impl("attn", register_fn=_Activation)


class _Activation:
    """Overrides the operators until PyTorch calls `remove`."""

    def __init__(self) -> None:
        untyped: Any = torch.library.Library
        self._library = untyped("aten", "IMPL")
        kernels = {
            "_flash_attention_forward": _forward,
            "_flash_attention_forward_no_dropout_inplace": _forward_in_place,
            "_flash_attention_backward": _backward,
            "_scaled_dot_product_flash_attention": _sdpa_forward,
            "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
        }
        for name, kernel in kernels.items():
            if hasattr(torch.ops.aten, name):
                self._library.impl(name, kernel, "CUDA")

    def remove(self) -> None:
        self._library._destroy()


def _options(
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> Options:
    """The options that the two passes share. These operators align `is_causal` bottom-right."""
    options: Options = {"scale": scale}
    left = None if window_size_left is None or window_size_left < 0 else window_size_left
    right = None if window_size_right is None or window_size_right < 0 else window_size_right
    if is_causal:
        right = 0
    if left is None and right == 0:
        options["mask"] = "causal"
    elif left is not None or right is not None:
        options["window"] = (left, right)
    if cum_seq_q is not None:
        options["cu_seqlens_q"], options["cu_seqlens_kv"] = cum_seq_q, cum_seq_k
        options["max_q_len"], options["max_kv_len"] = max_q, max_k
    return options


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
    is_training: bool = False,
    **shared: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    if return_debug_mask:
        raise Unsupported("attn never holds the weights; pass return_debug_mask=False")
    if block_table is not None and seqused_k is None:
        raise InvalidArgument("`block_table` needs `seqused_k`, the keys of each sequence")
    is_training = is_training or _needs_gradients(query, key, value)
    if is_training and (seqused_k is not None or alibi_slopes is not None):
        raise Unsupported(
            "PyTorch passes neither `seqused_k` nor `alibi_slopes` to the backward operator, so "
            "the gradients would be wrong; train with attn_kernels.attention"
        )

    options = _options(cum_seq_q, cum_seq_k, max_q, max_k, is_causal, **shared)
    if seqused_k is not None:
        if block_table is None and cum_seq_k is not None:
            # Packed keys with gaps between the sequences are a cache with pages of one token.
            steps = torch.arange(max_k, dtype=torch.int32, device=key.device)
            block_table, key, value = cum_seq_k[:-1, None] + steps, key[:, None], value[:, None]
        options["kv_lens"], options["block_table"] = seqused_k, block_table
        options["cu_seqlens_kv"] = None
    if alibi_slopes is not None and alibi_slopes.dim() == 2:
        distance = "(query + kv_len - q_len - key).abs() as f32"
        options["score"] = f"score - slopes[batch][head] * ({distance})"
        options["inputs"] = {"slopes": alibi_slopes.contiguous()}
    else:
        options["alibi_slopes"] = alibi_slopes
    if num_splits:
        options["splits"] = num_splits

    state = draw(query) if dropout_p else query.new_empty(2, dtype=torch.int64)
    if dropout_p:
        options["dropout"], options["dropout_state"] = dropout_p, state

    if out is None and value.shape[-1] == query.shape[-1]:
        out = torch.empty_like(query)
    options["for_backward"] = is_training
    with torch.no_grad():
        out, lse = attention(query, key, value, return_lse=True, out=out, **options)
    state = state.view(torch.uint64)
    return out, lse, state, state.new_empty(()), query.new_empty(0)


def _needs_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _forward_in_place(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return _forward(*arguments, out=out, **keywords)[1]


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    grad_logsumexp: Tensor | None = None,
    **shared: Any,
) -> _Gradients:
    options = _options(cum_seq_q, cum_seq_k, max_q, max_k, is_causal, **shared)
    if dropout_p:
        options["dropout"], options["dropout_state"] = dropout_p, rng_state
    with torch.no_grad():
        grads = attention_backward(
            grad_out, query, key, value, out, logsumexp, d_lse=grad_logsumexp, **options
        )
    return _laid_like(query, grads[0]), _laid_like(key, grads[1]), _laid_like(value, grads[2])


def _laid_like(tensor: Tensor, grad: Tensor) -> Tensor:
    if grad.stride() == tensor.stride():
        return grad
    like = torch.empty_like(tensor)
    return grad if grad.stride() == like.stride() else like.copy_(grad)


def _sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    lengths = (None, None, q.shape[1], k.shape[1])
    flags = (dropout_p, is_causal, return_debug_mask)
    is_training = _needs_gradients(query, key, value)
    out, lse, *rest = _forward(q, k, v, *lengths, *flags, scale=scale, is_training=is_training)
    return out.transpose(1, 2), lse, *lengths, *rest


def _sdpa_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> _Gradients:
    d_out, q, k, v, out = (x.transpose(1, 2) for x in (grad_out, query, key, value, out))
    dq, dk, dv = _backward(d_out, q, k, v, out, *rest, scale=scale)
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)
