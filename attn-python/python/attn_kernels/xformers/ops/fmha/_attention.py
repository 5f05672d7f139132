"""`memory_efficient_attention`."""

from typing import Any

import torch
from torch import Tensor

from .... import InvalidArgument, Unsupported, attention
from ....options import Options
from ._lengths import check_tokens
from ._patterns import Pattern, pattern_of


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: object = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention over [batch, tokens, dim], with one or two axes of heads before `dim`, or none.

    `attn_bias` is an additive or boolean tensor of [batch, those heads, queries, keys], or a mask
    from `attn_bias` or from xformers itself. `p` is the probability of dropout.
    """
    if op is not None and op != (None, None):
        raise Unsupported("op names one of xformers' kernels, and attn runs its own; pass op=None")
    rank = query.dim()
    if rank not in (3, 4, 5) or key.dim() != rank or value.dim() != rank:
        raise InvalidArgument(
            f"query, key and value have {rank}, {key.dim()} and {value.dim()} axes; "
            "give them all 3, all 4 or all 5"
        )
    q, k, v = _one_axis_of_heads(query, key, value)
    options: Options = {"scale": scale, "out_dtype": output_dtype}
    if p:
        options["dropout"] = p

    pattern = None if attn_bias is None else pattern_of(attn_bias)
    if pattern is not None:
        options.update(_band_options(pattern, attn_bias))
    bias = _tensor_of(attn_bias, pattern)
    if bias is not None:
        bias = _bias_with_one_axis_of_heads(bias, query)
        options["attn_mask" if bias.dtype == torch.bool else "bias"] = bias

    if pattern is not None and pattern.keys != "dense":
        out = _attend_blocks(q, k, v, pattern, attn_bias, options)
    else:
        out = attention(q, k, v, **options)
    return out if rank == 4 else out.view(*query.shape[:-1], out.shape[-1])


def _one_axis_of_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if q.dim() == 4:
        return q, k, v
    if q.dim() == 3:
        return q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2)
    if any(x.shape[2] != q.shape[2] or x.shape[3] not in (1, q.shape[3]) for x in (k, v)):
        raise InvalidArgument(
            f"key and value have the shapes {list(k.shape)} and {list(v.shape)}; "
            f"expand their groups and heads to the query's {list(q.shape[2:4])}"
        )
    # Heads that were expanded from one are GQA, and need no copy, unless each wants a gradient.
    trains = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
    if k.stride(3) == 0 and v.stride(3) == 0 and not trains:
        k, v = k[:, :, :, :1], v[:, :, :, :1]
    return q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3)


def _tensor_of(attn_bias: Any, pattern: Pattern | None) -> Tensor | None:
    """The additive tensor that `attn_bias` is or holds."""
    if type(attn_bias).__name__ == "LowerTriangularMaskWithTensorBias":
        # Some releases of xformers make this mask a subclass of Tensor.
        held: Tensor = getattr(
            attn_bias, "_subtensor" if isinstance(attn_bias, Tensor) else "_bias"
        )
        return held
    if attn_bias is None or pattern is not None:
        return None
    if isinstance(attn_bias, Tensor):
        return attn_bias
    raise Unsupported(
        f"attn does not know the mask {type(attn_bias).__name__}; pass it as a tensor, from "
        "attn_bias.materialize((batch, heads, queries, keys), query.dtype, query.device)"
    )


def _bias_with_one_axis_of_heads(bias: Tensor, query: Tensor) -> Tensor:
    if bias.dim() != query.dim():
        raise InvalidArgument(
            f"attn_bias has {bias.dim()} axes; give it the query's {query.dim()}: "
            "the batch, the query's axes of heads, the queries and the keys"
        )
    if bias.dim() == 5:
        return bias.expand(-1, *query.shape[2:4], -1, -1).flatten(1, 2)
    return bias.unsqueeze(1) if bias.dim() == 3 else bias


def _band_options(pattern: Pattern, mask: Any) -> Options:
    if pattern.right is None:
        return {}
    if pattern.left is None:
        return {"mask": "causal_top_left" if pattern.top_left else "causal"}
    # A `window` lies on the bottom-right diagonal, which in a square block is the top-left one.
    if pattern.top_left and mask.q_seqinfo.seqstart_py != mask.k_seqinfo.seqstart_py:
        return {"mask": "causal_top_left", "visible": f"query - key <= {pattern.left}"}
    return {"window": (pattern.left, pattern.right)}


def _attend_blocks(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, mask: Any, options: Options
) -> Tensor:
    queries, keys = mask.q_seqinfo, mask.k_seqinfo
    check_tokens("query", q, queries.seqstart_py[-1])
    options["cu_seqlens_q"] = queries.seqstart.to(q.device)
    options["max_q_len"] = queries.max_seqlen
    if pattern.keys == "packed":
        check_tokens("key", k, keys.seqstart_py[-1])
        options["cu_seqlens_kv"] = keys.seqstart.to(q.device)
        options["max_kv_len"] = keys.max_seqlen
        return attention(q.squeeze(0), k.squeeze(0), v.squeeze(0), **options).unsqueeze(0)

    if pattern.keys == "paged":
        page, table = mask.page_size, mask.block_tables.to(q.device)
        pages = k.shape[1] // page
    else:
        # A sequence's padded keys are one page.
        page, pages = keys.padding, keys.seqlen.shape[0]
        table = torch.arange(pages, dtype=torch.int32, device=q.device).unsqueeze(1)
    check_tokens("key", k, pages * page)
    check_tokens("value", v, pages * page)
    # There is no `max_kv_len`, since a decoding loop may raise `seqlen` in place.
    options["kv_lens"], options["block_table"] = keys.seqlen.to(q.device), table
    k, v = k.view(pages, page, *k.shape[2:]), v.view(pages, page, *v.shape[2:])
    return attention(q.squeeze(0), k, v, **options).unsqueeze(0)
