"""Ulysses attention: ranks trade their tokens of all heads for all tokens of some heads."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import InvalidArgument, Unsupported, attention
from ..options import Options
from ._call import agree, from_bshd, given, to_bshd
from ._peers import Peers
from ._shards import Order, all_chunks, check_halves, join

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Options that have an entry for each query head: its axis, counted from the right.
_HEAD_AXIS = {
    **dict.fromkeys(("bias", "attn_mask", "block_mask"), -3),
    **dict.fromkeys(("alibi_slopes", "sinks", "q_scale"), -1),
}
_REFUSED = {
    "block_table": "a paged cache is not a shard of a sequence; gather its tokens first",
    "k_rope": "it would need an exchange of its own; keep all of a key's channels in `k`",
    "sorted_tiles": "they were sorted for other heads; leave them out, and each call sorts",
    "out_order": "the exchange lays out the output; leave it out, and permute the result",
    **dict.fromkeys(
        ("out", "return_lse", "return_max_logit"),
        "only the output is exchanged, into a new tensor; leave it out",
    ),
}


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    order: Order = "zigzag",
    **options: Unpack[Options],
) -> Tensor:
    """Attention over a sequence of which each rank of `group` has a shard, in that `order`.

    It is differentiable in `q`, `k`, `v`, `bias` and `sinks`. The group's size must divide the
    query heads. `options` are those of `attention`, for the whole sequence and all heads.
    """
    stated = given(options)
    axes = stated.pop("axes", "bshd")
    packed = q.dim() == 3
    q, k, v = (to_bshd(x, axes) for x in (q, k, v))
    peers = Peers(group, q.device)
    agree(peers, "ulysses_attention", (q, k, v), order, stated)

    for name, reason in _REFUSED.items():
        if name in stated:
            raise Unsupported(f"Ulysses attention cannot serve `{name}`: {reason}")
    heads, kv_heads = q.shape[2], k.shape[2]
    if heads % peers.size:
        raise Unsupported(
            f"Ulysses attention cannot divide {heads} heads among {peers.size} ranks; use a "
            "group whose size divides them, or ring_attention"
        )
    if not kv_heads or heads % kv_heads or v.shape[:3] != k.shape[:3]:
        raise InvalidArgument(
            f"Q has {heads} heads, K {kv_heads} and V {v.shape[2]}; K and V must have the same "
            "tokens and heads, and their heads must divide Q's"
        )
    check_halves(q.shape[1], order)
    check_halves(k.shape[1], order)

    # Where ranks share a KV head, each gets a copy, and autograd sums the copies' gradients.
    copies = peers.size // math.gcd(kv_heads, peers.size)
    local = _for_rank(stated, peers, heads, kv_heads, copies)
    if copies > 1:
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (k, v))
    q, k, v = (_Exchange.apply(x, peers, order, True) for x in (q, k, v))
    if packed:
        out = attention(q.squeeze(0), k.squeeze(0), v.squeeze(0), **local).unsqueeze(0)
    else:
        out = attention(q, k, v, **local)
    out = _Exchange.apply(out, peers, order, False)
    return out.squeeze(0) if packed else from_bshd(out, axes)


def _for_rank(
    options: dict[str, Any], peers: Peers, heads: int, kv_heads: int, copies: int
) -> Options:
    """The options for this rank's heads."""
    local = dict(options)
    for name, value in options.items():
        if name in ("q_scale", "k_scale", "v_scale") and value.dim() > 1:
            raise Unsupported(
                "Ulysses attention does not exchange block scales; use a scale for each tensor "
                "or head"
            )
        if name in _HEAD_AXIS:
            local[name] = _own_heads(name, value, _HEAD_AXIS[name], heads, 1, peers)
        elif name in ("k_scale", "v_scale"):
            local[name] = _own_heads(name, value, -1, kv_heads, copies, peers)
        elif name in ("visible", "score") and re.search(r"\bhead\b", value):
            # As an input, it leaves all ranks with one kernel.
            first = peers.rank * heads // peers.size
            local[name] = f"let head = head + first_head_of_rank; {value}"
            local["inputs"] = {
                **options.get("inputs", {}),
                "first_head_of_rank": torch.full((), first, dtype=torch.int32, device=peers.device),
            }
    if options.get("dropout"):
        # Each rank numbers its heads from 0, so one seed would drop the same weights on all.
        if "seed" in options:
            local["seed"] = (options["seed"] + peers.rank) % 2**64
        elif "dropout_state" in options:
            local["dropout_state"] = options["dropout_state"] + peers.rank
        else:
            local["dropout_state"] = torch.randint(2**62, (2,), device=peers.device) + peers.rank
    return cast(Options, local)


def _own_heads(
    name: str, tensor: Tensor, axis: int, heads: int, copies: int, peers: Peers
) -> Tensor:
    if tensor.dim() < -axis or tensor.shape[axis] == 1:
        return tensor
    if tensor.shape[axis] != heads:
        raise InvalidArgument(
            f"`{name}` has {tensor.shape[axis]} heads; give it all {heads}, and not this rank's"
        )
    if copies > 1:
        tensor = tensor.repeat_interleave(copies, axis)
    return tensor.chunk(peers.size, axis)[peers.rank]


class _Exchange(torch.autograd.Function):
    """One all-to-all. It only moves elements, so its gradient is the one in the other direction."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, peers: Peers, order: Order, to_heads: bool) -> Tensor:
        ctx.back = (peers, order, not to_heads)
        numbers = all_chunks(peers.size, order)
        each = len(numbers) // peers.size
        # On the wire the axes are [rank, chunk, batch, token, head, dim].
        if to_heads:
            parts = torch.unflatten(torch.unflatten(tensor, 2, (peers.size, -1)), 1, (each, -1))
            arrived = peers.all_to_all(parts.permute(3, 1, 0, 2, 4, 5))
            return join(arrived.flatten(0, 1).unbind(), 1, peers.size, order)
        chunks = tensor.tensor_split(len(numbers), 1)
        parts = torch.unflatten(torch.stack([chunks[number] for number in numbers]), 0, (-1, each))
        return peers.all_to_all(parts).permute(2, 1, 3, 0, 4, 5).flatten(3, 4).flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.back), None, None, None
