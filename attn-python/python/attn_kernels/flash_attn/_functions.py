"""`flash_attn_func`, `flash_attn_varlen_func`, and their forms for stacked Q, K and V."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import InvalidArgument, attention
from ..options import Options
from ._conventions import alibi_options, flash_lse, score_options
from ._probabilities import attention_with_probabilities


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, tokens, heads, dim], with masks aligned bottom-right.

    Returns the output, or with `return_attn_probs` the output, the log-sum-exp and the weights.
    The weights are an empty tensor without dropout; with it, dropped ones are negated.
    Unless `deterministic` is set, or PyTorch's own switch for that, dQ is summed in any order.
    """
    options = score_options(softmax_scale, causal, window_size, softcap)
    if alibi_slopes is not None:
        options.update(alibi_options(alibi_slopes, q.shape[0], q.shape[-2]))
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for sequences that lie end to end in [tokens, heads, dim].

    With `block_table`, K and V are [pages, page size, heads, dim] and there is no backward pass.
    """
    options = score_options(softmax_scale, causal, window_size, softcap)
    if alibi_slopes is not None:
        options.update(alibi_options(alibi_slopes, cu_seqlens_q.shape[0] - 1, q.shape[-2]))
    options["cu_seqlens_q"] = cu_seqlens_q
    options["max_q_len"], options["max_kv_len"] = int(max_seqlen_q), int(max_seqlen_k)
    if block_table is None:
        options["cu_seqlens_kv"] = cu_seqlens_k
    else:
        options["kv_lens"], options["block_table"] = cu_seqlens_k.diff(), block_table
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on the parts of [batch, tokens, 3, heads, dim]."""
    q, k, v = _unstack("qkv", qkv, 3)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with K and V in [batch, tokens, 2, heads, dim]."""
    k, v = _unstack("kv", kv, 2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on the parts of [tokens, 3, heads, dim]."""
    q, k, v = _unstack("qkv", qkv, 3)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with K and V in [tokens, 2, heads, dim]."""
    k, v = _unstack("kv", kv, 2)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def _unstack(name: str, stacked: Tensor, parts: int) -> tuple[Tensor, ...]:
    if stacked.dim() < 4 or stacked.shape[-3] != parts:
        raise InvalidArgument(
            f"{name} has the shape {list(stacked.shape)}; "
            f"stack its parts so that it ends in [tokens, {parts}, heads, dim]"
        )
    return stacked.unbind(-3)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    deterministic: bool,
    return_attn_probs: bool,
    options: Options,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    if not deterministic and torch.is_grad_enabled():
        options["deterministic"] = False
    if dropout_p:
        options["dropout"] = dropout_p
    if not return_attn_probs:
        return attention(q, k, v, **options)
    if dropout_p:
        out, lse, probabilities = attention_with_probabilities(q, k, v, options)
        return out, flash_lse(lse), probabilities
    out, lse = attention(q, k, v, return_lse=True, **options)
    return out, flash_lse(lse), q.new_empty(0)
