"""From keyword arguments to an operator's: a text that names them, and lists of their values.

`src/wording.rs` reads the text, and judges every name. Dynamo traces this file, so lengths and
seeds stay out of the text, and do not make it compile again.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._errors import InvalidArgument

BETWEEN = "\x1f"
Values = tuple[list[Tensor], list[float], list[int]]
_OF_DROPOUT = ("dropout", "seed", "offset", "dropout_state")


class Encoded(NamedTuple):
    """A constant option's part of the text, made once, to give in place of its value."""

    text: str


def encode(options: Mapping[str, Any]) -> tuple[float | None, str, Values]:
    """The scale, the text and the values."""
    scale, text = None, ""
    values: Values = [], [], []
    for name, value in options.items():
        if value is None:
            continue
        if name == "scale":
            scale = _real(name, value)
        elif isinstance(value, str) and BETWEEN not in value:  # The usual case, without a call.
            text += f"{name}={value}{BETWEEN}"
        elif name in _OF_DROPOUT and options.get("dropout") == 0:
            continue
        elif isinstance(value, Tensor):
            values[0].append(value)
            text += f"{name}:tensor{BETWEEN}"
        else:
            text += _items(name, value, values)
    return scale, text, values


def _items(name: str, value: Any, values: Values) -> str:
    if isinstance(value, Encoded):
        return value.text
    if isinstance(value, str):
        return _word(name, value)
    if isinstance(value, Tensor):
        values[0].append(value)
        return f"{name}:tensor{BETWEEN}"
    if isinstance(value, bool):
        return _word(name, "true" if value else "false")
    if name in ("softcap", "dropout") or isinstance(value, float):
        values[1].append(_real(name, value))
        return f"{name}:real{BETWEEN}"
    if name == "block_size" or isinstance(value, torch.dtype):
        return _word(name, f"{value}")
    if name == "window" and isinstance(value, (tuple, list)) and len(value) == 2:
        return _word(name, "pair") + _parts(name, value, values)
    if name == "sorted_tiles" and isinstance(value, tuple):
        return _parts(name, value, values)
    if name == "inputs" and _is_mapping_of(Tensor, value):
        values[0].extend(value.values())
        return "".join([_word(name, f"{one.dtype} {key}") for key, one in value.items()])
    if name == "otherwise" and isinstance(value, (tuple, list)):
        return "".join([_word(name, _overrides(entry)) for entry in value])
    values[2].append(_integer(name, value))
    return f"{name}:integer{BETWEEN}"


def _word(name: str, word: str) -> str:
    if BETWEEN in word:
        raise InvalidArgument(f"`{name}` has the control character U+001F; take it out")
    return f"{name}={word}{BETWEEN}"


def _parts(name: str, parts: Any, values: Values) -> str:
    given = [(f"{name}[{at}]", part) for at, part in enumerate(parts) if part is not None]
    return "".join([_items(key, part, values) for key, part in given])


def _overrides(entry: Any) -> str:
    if not _is_mapping_of(str, entry):
        raise InvalidArgument(f'`otherwise` has {entry!r}; give entries like {{"accum": "fp32"}}')
    return " ".join([f"{key}={value}" for key, value in entry.items()])


def _is_mapping_of(kind: type, value: Any) -> bool:
    return isinstance(value, Mapping) and all([isinstance(one, kind) for one in value.values()])


def _real(name: str, value: Any) -> float:
    if not hasattr(type(value), "__float__"):
        raise _misfit(name, value)
    return float(value)


def _integer(name: str, value: Any) -> int:
    """As an i64. A seed may be unsigned, and keeps its bits."""
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(type(value), "__index__"):
            raise _misfit(name, value)
        value = operator.index(value)
    number: int = value
    if name in ("seed", "offset") and 2**63 <= number < 2**64:
        return number - 2**64
    if not -(2**63) <= number < 2**63:
        raise InvalidArgument(f"`{name}` is {number}, which does not fit in 64 bits")
    return number


def _misfit(name: str, value: Any) -> InvalidArgument:
    return InvalidArgument(
        f"`{name}` cannot be {value!r}; `attn_kernels.Options` has the options and their types"
    )
