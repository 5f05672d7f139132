"""What follows from the text of a call's options: its kernels, and the shapes of its results."""

import functools
from os import PathLike

import torch
from torch import Tensor

from . import _native
from ._errors import InvalidArgument


class Call:
    """Every call with one text. The real kernels and the fake ones both allocate through it."""

    def __init__(self, text: str) -> None:
        self.native = native = _native.Call(text)
        self.gives_lse, self.gives_max_logit = native.gives_lse, native.gives_max_logit
        self.needs_seed, self.tensor_names = native.needs_seed, native.tensor_names
        # The options whose gradients the backward pass gives, in order.
        self.learnt = ["sinks"] * ("sinks" in self.tensor_names) + ["bias"] * native.gives_d_bias
        self._row_axes, self._memory_order = native.row_axes, native.memory_order
        self.is_packed = len(self._row_axes) == 2
        self._is_like_q = self._memory_order is None and native.out_dtype is None
        self.out_dtype: torch.dtype | None = None
        if native.out_dtype is not None:
            self.out_dtype = getattr(torch, native.out_dtype, None)
            if not isinstance(self.out_dtype, torch.dtype):
                raise InvalidArgument(
                    f"out_dtype is {native.out_dtype!r}; give a torch.dtype, such as torch.bfloat16"
                )

    def output(self, q: Tensor, v: Tensor) -> Tensor:
        shape, v_shape = q.shape, v.shape
        if shape and v_shape and shape[-1] != v_shape[-1]:
            return self._empty(q, (*shape[:-1], v_shape[-1]), self.out_dtype)
        if self._is_like_q and q.is_contiguous():  # This way of allocating takes half the time.
            return torch.empty_like(q)
        return self._empty(q, shape, self.out_dtype)

    def statistics(self, q: Tensor) -> list[Tensor]:
        """The log-sum-exp and the highest logits, as far as they are asked for."""
        if not (self.gives_lse or self.gives_max_logit):
            return []
        rows = self.rows(q)
        shapes = [rows] * self.gives_lse + [rows[-2:-1]] * self.gives_max_logit
        return [q.new_empty(shape, dtype=torch.float32) for shape in shapes]

    def gradient(self, of: Tensor) -> Tensor:
        # The kernels leave alone the packed tokens that are in no sequence.
        return of.new_zeros(of.shape) if self.is_packed else self._empty(of, of.shape, None)

    def rows(self, q: Tensor) -> list[int]:
        """[batch, heads, queries], or [heads, tokens] when packed."""
        shape = q.shape
        if len(shape) != len(self._row_axes) + 1:
            axes = "the axes [tokens, heads, dim]" if self.is_packed else "4 axes"
            raise InvalidArgument(f"q is {list(shape)}, and must have {axes}")
        return [shape[axis] for axis in self._row_axes]

    def _empty(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
        if self._memory_order is None or len(shape) != 4:
            return like.new_empty(shape, dtype=dtype)
        outer, middle, inner, _ = self._memory_order
        strides = [1] * 4
        strides[inner] = shape[3]
        strides[middle] = strides[inner] * shape[inner]
        strides[outer] = strides[middle] * shape[middle]
        return like.new_empty_strided(shape, strides, dtype=dtype)


call_for = functools.cache(Call)


def precompile(
    variants: str | PathLike[str], device: torch.device | str | int | None = None
) -> list[str]:
    """Compiles and loads the kernels of a `variants.yaml` for a GPU, and returns their names.

    Later calls take one of these kernels where it computes what they ask for, with its `otherwise`
    if they have none. So they wait for no compiler, and can be captured in a CUDA graph at once.
    The file's guards hold for all later calls on that GPU, which is the current one by default.
    """
    device = torch.device("cuda" if device is None else device)
    if device.type != "cuda":
        raise InvalidArgument(f"attn compiles for CUDA devices, and this is {device}")
    ordinal = torch.cuda.current_device() if device.index is None else device.index
    names = _native.precompile(variants, ordinal)
    call_for.cache_clear()
    return names
