"""Who gets the result of a compiled method. A library's own code may read only a part of it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

_GO_BETWEENS = ("mylib.", "peft.", "accelerate.", "torch.amp.", "torch.nn.parallel.distributed")
_CALLS_WITHOUT_HOOKS = ("_wrapped_call_impl", "_call_impl")


class Caller(NamedTuple):
    module: str
    function: str
    variables: Mapping[str, Any]


def receiver() -> Caller:
    """The first function up the stack that may read the result. With a hook, that is torch's."""
    frame = inspect.currentframe()
    while frame is not None:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        is_plain_call = module == nn.Module.__module__ and name in _CALLS_WITHOUT_HOOKS
        if not is_plain_call and not module.startswith(_GO_BETWEENS):
            is_library = module.startswith(("transformers.", "sentence_transformers."))
            return Caller(module, name, frame.f_locals if is_library else {})
        frame = frame.f_back
    return Caller("", "", {})
