"""NumPy functions as kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mylib.registry.schema.signature import as_tuple

DTYPES = (torch.float16, torch.float32, torch.float64)


def is_numpys_own(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return isinstance(function, np.ufunc) or module.partition(".")[0] == "numpy"


def on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` gets read-only arrays that share the tensors' memory."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):  # torch gives NaN without a word
            result = function(*map(_array, args), **{k: _array(x) for k, x in kwargs.items()})
        return tuple(map(as_tensor, as_tuple(result)))

    return call


def as_tensor(value: Any) -> Any:
    if isinstance(value, list | tuple):  # the gradients of a list
        return list(map(as_tensor, value))
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    fits = array.flags.writeable and all(stride >= 0 for stride in array.strides)
    return torch.from_numpy(array if fits else array.copy())


def _array(value: Any) -> Any:
    if isinstance(value, tuple):  # a backward's groups, some of them named
        items = map(_array, value)
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, list):
        return list(map(_array, value))
    if not isinstance(value, torch.Tensor):
        return value
    array = value.numpy(force=True)
    array.flags.writeable = False
    return array
