from collections.abc import Sequence
from os import PathLike
from types import ModuleType

from torch import Tensor

_Values = tuple[Sequence[Tensor], Sequence[float], Sequence[int]]
_Caches = tuple[Tensor, Tensor | None, bool, str]

VERSION: str

class Call:
    def __init__(self, text: str) -> None: ...
    @property
    def row_axes(self) -> list[int]: ...
    @property
    def memory_order(self) -> list[int] | None: ...
    @property
    def out_dtype(self) -> str | None: ...
    @property
    def gives_lse(self) -> bool: ...
    @property
    def gives_max_logit(self) -> bool: ...
    @property
    def gives_d_bias(self) -> bool: ...
    @property
    def needs_seed(self) -> bool: ...
    @property
    def tensor_names(self) -> list[str]: ...
    def forward(
        self,
        heads: Sequence[Tensor],
        scale: float | None,
        values: _Values,
        statistics: Sequence[Tensor],
    ) -> None: ...
    def backward(
        self,
        heads: Sequence[Tensor],
        scale: float | None,
        values: _Values,
        rest: Sequence[Tensor | None],
    ) -> None: ...
    def sort_tiles(
        self, heads: Sequence[Tensor], scale: float | None, values: _Values
    ) -> tuple[Tensor, int, int]: ...

def start(host: ModuleType) -> None: ...
def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], axes: str) -> None: ...
def merge_backward(outs: Sequence[Tensor], lses: Sequence[Tensor], axes: str) -> None: ...
def append(
    new: Sequence[Tensor],
    caches: _Caches,
    places: Sequence[Tensor | None],
    limits: Sequence[int | None],
    rope: tuple[Tensor | None, Tensor | None, Tensor | None, bool],
    queries: Sequence[Tensor] | None,
    scales: Sequence[Tensor | None],
    /,
) -> None: ...
def copy(pairs: Sequence[Tensor], caches: _Caches, is_of_pages: bool, /) -> None: ...
def precompile(path: str | PathLike[str], ordinal: int) -> list[str]: ...
def command(
    arguments: Sequence[str], this_program: Sequence[str], default_variants: str | PathLike[str]
) -> int: ...
