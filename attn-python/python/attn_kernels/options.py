"""The keyword arguments of `attention`, as types.

Nothing here decides what is supported. Names and values go to Rust, which judges them.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

import torch
from torch import Tensor

__all__ = ["Options", "SortedTiles"]


class SortedTiles(NamedTuple):
    """What `sort_tiles` found out about a sparse mask, for calls with the same mask and shapes."""

    lists: Tensor
    # What they were sorted for, in each pass. A call that they do not fit is refused.
    forward: int
    backward: int


class Options(TypedDict, total=False):
    """Every option of a call. `None` means the same as leaving it out."""

    # The order of the axes of Q, K, V and the output. Packed tensors are [tokens, heads, dim].
    axes: Literal["bshd", "bhsd", "sbhd"] | None
    # The order in which the output lies in memory, if not that of `axes`.
    out_order: Literal["bshd", "bhsd", "sbhd"] | None

    # "causal" aligns bottom-right, as flash-attn does. "causal_top_left" is PyTorch's.
    mask: Literal["none", "causal", "causal_top_left"] | None
    # The keys seen left and right of the bottom-right diagonal. `None` is all of them.
    window: tuple[int | None, int | None] | None
    # These three are [batch, heads, queries, keys], whatever `axes` is, and they broadcast.
    bias: Tensor | None
    attn_mask: Tensor | None
    block_mask: Tensor | None
    # The side of a block of `block_mask`.
    block_size: int | None
    # Mask and score functions, as in variants.yaml, and the tensors that they read.
    visible: str | None
    score: str | None
    inputs: Mapping[str, Tensor] | None
    sorted_tiles: SortedTiles | None

    scale: float | None
    softcap: float | None
    # f32 [heads].
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    softmax: Literal["vanilla", "off_by_one", "learnable"] | None
    # Without `seed`, the mask is drawn from PyTorch's generator for the device.
    dropout: float | None
    seed: int | None
    offset: int | None
    # int64 [seed, offset] on the device, in place of those two. A graph reads it at each replay.
    dropout_state: Tensor | None

    # All i32. Packed sequences take both `cu_seqlens`. A paged cache takes `cu_seqlens_q`,
    # `kv_lens` and `block_table`. A padded batch takes `kv_lens`, and perhaps the last two.
    cu_seqlens_q: Tensor | None
    cu_seqlens_kv: Tensor | None
    kv_lens: Tensor | None
    block_table: Tensor | None
    q_lens: Tensor | None
    kv_starts: Tensor | None
    max_q_len: int | None
    max_kv_len: int | None
    # The last channels of MLA's keys, if `k` has only their latent part.
    k_rope: Tensor | None
    # Flash-decoding: a number of splits or "auto"; or the keys in each split.
    splits: int | Literal["auto"] | None
    split_size: int | None

    # f32 dequantisation scales of e4m3 tensors, or E8M0 block scales, which mean mxfp8.
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    out_scale: Tensor | None
    out_dtype: torch.dtype | None

    # As in variants.yaml.
    quant: str | None
    accum: str | None
    family: str | None
    otherwise: Sequence[Mapping[str, str]] | None
    # Start from the first of these modes that the GPU runs natively, without a warning.
    mode_by_gpu: bool | None
    # False lets the backward pass sum dQ in any order, which is faster. The default is True, and
    # `torch.use_deterministic_algorithms(True)` overrides False.
    deterministic: bool | None
    # `attention_backward` will follow. Take its kernel, whose log-sum-exp is more exact.
    for_backward: bool | None
