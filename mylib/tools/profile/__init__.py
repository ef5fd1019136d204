"""`mylib.profile`: where a compiled model's time goes."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from mylib.compile_backend import torch_private as backend_private
from mylib.compile_backend.options import validated
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.select import load
from mylib.compile_backend.select.stopwatch import timed
from mylib.integrations import libraries, methods
from mylib.integrations.methods import Method
from mylib.tools import torch_private
from mylib.tools.errors import BadInput
from mylib.tools.models import calls
from mylib.tools.profile import marks, tables
from mylib.tools.profile.results import Profile

_MOST_WARM_UPS = 5
_FEWEST_CALLS, _MOST_CALLS = 3, 30  # the profiler takes long to sort its events
# Steps are marked in Inductor's Python wrapper, which a CUDA graph or a C++ wrapper would not run.
_VISIBLE = {"triton.cudagraphs": False, "cpp_wrapper": False}


class _Marking(Recorder):
    """The real backend, with a range in the profiler for each step of its code."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[marks.Step] = []
        self.functions: list[Any] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.functions.append(backend_private.code_being_compiled())
        return super().__call__(*args, **kwargs)

    def reuse(self, *_: Any) -> bool:
        """The marks are in the code, so each layer needs its own."""
        return False

    def compile(self, compilation: Any, module: Any, inputs: Any, config: Any, *_: Any) -> Any:
        lower = backend_private.lower_with_inductor
        with marks.marking(self.steps):
            return super().compile(compilation, module, inputs, config | _VISIBLE, lower)

    def recompiles(self) -> dict[str, int]:
        counts = Counter(filter(None, self.functions))
        return {code.co_name: count - 1 for code, count in counts.items() if count > 1}


def profile(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    seconds: float = 2.0,
    train: bool = False,
) -> Profile:
    """Compiles `model` with mylib, and profiles `model(*args, **kwargs)` for about `seconds`.

    It runs without gradients, or with `train` with a backward pass. A transformers model's
    `generate` runs as under `mylib.compile`.
    """
    args, kwargs, backend = calls.positional(model, args), kwargs or {}, _Marking()
    with _compiled(model, backend, options) as (plain, compiled):
        leaves = calls.trainable(plain, args, kwargs) if train else None
        call = functools.partial(timed, calls.as_call(compiled, args, kwargs, leaves), 1, True)
        _settle(call, backend)
        graphs, is_disturbed = len(backend.journals), load.watch()
        unprofiled = _times(call, seconds / 4)
        with torch.profiler.profile() as profiler:
            spent = _times(call, seconds)
        was_busy = is_disturbed()
    if len(backend.journals) > graphs:
        raise _never_settles(backend)
    result = tables.summarise(backend.steps, profiler.events(), spent)
    result.unprofiled_ms, result.was_busy = 1e3 * statistics.median(unprofiled), was_busy
    result.graph_breaks, result.recompiles = backend.graph_breaks, backend.recompiles()
    return result


@contextlib.contextmanager
def _compiled(
    model: calls.Model, backend: _Marking, options: Mapping[str, Any] | None
) -> Iterator[tuple[calls.Model, calls.Model]]:
    """Gives the plain callable, and the compiled one."""
    owner: Any = (
        model.entry.module if isinstance(model, Method) else getattr(model, "__self__", None)
    )
    if libraries.is_known(owner) and getattr(model, "__name__", "") == "generate":
        own = next((x.function.options for x in methods.within([owner])), {})
        options = validated(own if options is None else options)
        with methods.compiled_by(backend, [*libraries.entries(owner)], options):
            yield model, owner.generate
        return
    with (
        calls.uncompiled(model, options) as (plain, options),
        torch_private.compiled_aside(plain, backend, options, dynamic=None) as compiled,
    ):
        yield plain, compiled


def _times(call: Callable[[], tuple[float, Any]], seconds: float) -> list[float]:
    spent: list[float] = []
    while len(spent) < _FEWEST_CALLS or (len(spent) < _MOST_CALLS and sum(spent) < seconds):
        spent.append(call()[0])
    return spent


def _settle(call: Callable[[], Any], backend: _Marking) -> None:
    """Calls until a call compiles nothing."""
    for _ in range(_MOST_WARM_UPS):
        graphs = len(backend.journals)
        call()
        if not backend.journals:
            raise BadInput(calls.NO_GRAPH)
        if len(backend.journals) == graphs:
            return
    raise _never_settles(backend)


def _never_settles(backend: _Marking) -> BadInput:
    names = ", ".join(f"`{name}`" for name in backend.recompiles()) or "The model"
    return BadInput(
        f"{names} keeps compiling again on the same inputs, so no steady call can be profiled. "
        "TORCH_LOGS=recompiles says what changes."
    )
