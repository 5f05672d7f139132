"""Ring attention: queries stay where they are, and K and V go round the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from .. import InvalidArgument, Unsupported, attention, attention_backward
from ..options import Options
from ._call import agree, from_bshd, given, to_bshd
from ._peers import Peers
from ._shards import Order, check_halves

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Options that mean the same for any block of scores, wherever in the sequence it lies.
_EVERY_BLOCK = (
    "scale",
    "softcap",
    "quant",
    "accum",
    "family",
    "otherwise",
    "mode_by_gpu",
    "deterministic",
)
# Options for the block of a rank's own keys: it holds the diagonal, and counts the sink once.
_OWN_BLOCK = ("mask", "sinks", "softmax")
_ALL = slice(None)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    order: Order = "zigzag",
    **options: Unpack[Options],
) -> Tensor:
    """Attention over a sequence of which each rank of `group` has a shard, in that `order`.

    It is differentiable in `q`, `k`, `v` and `sinks`, takes any number of heads, and needs memory
    in proportion to the shard. Of `attention`'s options it takes `axes`, `mask`, `scale`,
    `softcap`, `sinks`, `softmax`, `deterministic`, and those that choose a precision or a family.
    """
    stated = given(options)
    axes = stated.pop("axes", "bshd")
    packed = q.dim() == 3
    q, k, v = (to_bshd(x, axes) for x in (q, k, v))
    peers = Peers(group, q.device)
    agree(peers, "ring_attention", (q, k, v), order, stated)

    refused = [f"`{name}`" for name in stated if name not in _EVERY_BLOCK + _OWN_BLOCK]
    if refused or packed:
        raise Unsupported(
            f"ring attention cannot serve {', '.join(refused) or 'packed tokens'}, since it "
            "computes blocks that do not know their place in the sequence; use ulysses_attention"
        )
    causal = stated.get("mask", "none") != "none"
    if causal:
        if q.shape[1] != k.shape[1]:
            raise Unsupported(
                f"causal ring attention needs as many queries as keys, and has {q.shape[1]} and "
                f"{k.shape[1]} on each rank; use ulysses_attention"
            )
        check_halves(q.shape[1], order)
    if not k.shape[1]:
        raise InvalidArgument("the shards of K and V are empty; give each rank at least one key")

    sinks = stated.pop("sinks", None)
    tracked = [x for x in (q, k, v, sinks) if x is not None and x.requires_grad]
    ring = _Ring(peers, order, causal, stated, bool(tracked) and torch.is_grad_enabled())
    return from_bshd(_RingAttention.apply(q, k, v, sinks, ring), axes)


class _Block(NamedTuple):
    """One call: these of a rank's queries, on these of the keys that it holds for now."""

    queries: slice
    keys: slice
    options: Options


@dataclass(frozen=True)
class _Ring:
    peers: Peers
    order: Order
    causal: bool
    options: dict[str, Any]
    is_training: bool

    def steps(
        self, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Iterator[tuple[_Block | None, Tensor, Tensor]]:
        """Each rank's K and V in turn, from this one's own, while the next are on their way."""
        for step in range(self.peers.size):
            arrival = self.peers.rotate([k, v]) if step + 1 < self.peers.size else None
            yield self._block(step, k.shape[1], sinks), k, v
            if arrival is not None:
                k, v = arrival()

    def _block(self, step: int, length: int, sinks: Tensor | None) -> _Block | None:
        """What is visible of the keys that began `step` ranks back, if anything."""
        if step == 0:
            # A shard's tokens are in order, so its own mask is the plain one.
            return _Block(_ALL, _ALL, cast(Options, {**self.options, "sinks": sinks}))
        options = cast(Options, {n: x for n, x in self.options.items() if n in _EVERY_BLOCK})
        from_lower_rank = step <= self.peers.rank
        if not self.causal:
            return _Block(_ALL, _ALL, options)
        if self.order == "contiguous":
            return _Block(_ALL, _ALL, options) if from_lower_rank else None
        # A lower rank's chunks lie before and after both of ours, and a higher rank's between
        # them. Either way, half of the scores are wholly visible and the rest wholly hidden.
        if from_lower_rank:
            return _Block(_ALL, slice(length // 2), options)
        return _Block(slice(length // 2, None), _ALL, options)


class _RingAttention(torch.autograd.Function):
    """Sums across blocks are in f32, so that the error does not grow with the ring."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: _Ring
    ) -> Tensor:
        blocks = (
            (block.queries, _attend(q, held_k, held_v, block, ring.is_training))
            for block, held_k, held_v in ring.steps(k, v, sinks)
            if block is not None
        )
        _, (own, lse) = next(blocks)
        total = own.float()
        for rows, (part, part_lse) in blocks:
            # The new block's share of the row's weight.
            share = torch.sigmoid(part_lse - lse[:, :, rows]).transpose(1, 2).unsqueeze(-1)
            total[:, rows].lerp_(part.float(), share)
            lse[:, :, rows] = torch.logaddexp(lse[:, :, rows], part_lse)
        out = total.to(own.dtype)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.ring = ring
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        ring: _Ring = ctx.ring
        dq = torch.zeros_like(q, dtype=torch.float32)
        d_sinks = None
        # dK and dV follow their keys one step behind, and a last step takes them home.
        arrival: Callable[[], list[Tensor]] = lambda: [  # noqa: E731
            x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v)
        ]
        for block, held_k, held_v in ring.steps(k, v, sinks):
            if block is None:
                arrival = ring.peers.rotate(arrival(), tag=2)
                continue
            rows, keys, options = block
            # Under the whole row's output and log-sum-exp, this is the block's share.
            grads = attention_backward(
                d_out[:, rows],
                q[:, rows],
                held_k[:, keys],
                held_v[:, keys],
                out[:, rows],
                lse[:, :, rows].contiguous(),
                **options,
            )
            dq[:, rows].add_(grads[0])
            if len(grads) > 3:
                d_sinks = grads[3]
            dk, dv = arrival()
            dk[:, keys].add_(grads[1])
            dv[:, keys].add_(grads[2])
            arrival = ring.peers.rotate([dk, dv], tag=2)
        dq = dq.to(q.dtype)
        dk, dv = arrival()
        return dq, dk.to(k.dtype), dv.to(v.dtype), d_sinks, None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, block: _Block, is_training: bool
) -> tuple[Tensor, Tensor]:
    rows, keys, options = block
    options = {**options, "for_backward": is_training}
    return attention(q[:, rows], k[:, keys], v[:, keys], return_lse=True, **options)
