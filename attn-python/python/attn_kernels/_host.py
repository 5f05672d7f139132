"""What the native module asks of Python: streams, memory, a compiler, the log and exceptions."""

import functools
import logging
import os
import traceback
import warnings
from pathlib import Path

import torch
from torch import Tensor

from . import _nvrtc
from ._errors import Error, FallbackWarning, InvalidArgument, NeedsPadding, Unsupported

__all__ = ["Error", "InvalidArgument", "NeedsPadding", "Unsupported"]

logger = logging.getLogger("attn_kernels")
# `torch.cuda.current_stream` costs a quarter of a call. A build without CUDA has neither.
stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)

must_be_deterministic = torch.are_deterministic_algorithms_enabled

_LIBRARIES = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)
_warned: set[str] = set()


def allocate(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def nvrtc() -> Path | None:
    return None if os.environ.get("ATTN_NVRTC") else _nvrtc.of_torch()


@functools.cache
def advise_once(message: str) -> None:
    """Logs what is no fallback, and so must not become an error with those."""
    logger.warning("%s", message)


def warn_once(message: str) -> None:
    """Warns at the line of the user's that made the call."""
    if message in _warned:
        return
    files = [frame.filename for frame in reversed(traceback.extract_stack())]
    outside = (at for at, file in enumerate(files, 1) if not file.startswith(_LIBRARIES))
    warnings.warn(message, FallbackWarning, stacklevel=next(outside, 1))
    # Only now, so that a warning which is made an error is raised each time.
    _warned.add(message)
