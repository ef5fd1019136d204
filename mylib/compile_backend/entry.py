"""The object that `torch.compile(backend="mylib")` calls."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx

from mylib.compile_backend import equal_sizes, floats, interpreter, memory, overrides, torch_private
from mylib.compile_backend.compilation import Compilation
from mylib.compile_backend.confirm.confirmer import Answers
from mylib.compile_backend.options import Options, split
from mylib.compile_backend.planning.linking import unwrapped
from mylib.compile_backend.report import records
from mylib.compile_backend.report.decisions import Place, Stage
from mylib.compile_backend.select import builds
from mylib.compile_backend.split import layers, whole
from mylib.compile_backend.split.linking import Code
from mylib.compile_backend.unpad import unpadding
from mylib.registry.cpp import toolchain
from mylib.registry.definition import live
from mylib.registry.errors import BuildError, warn_once
from mylib.registry.steps import primitives
from mylib.runtime import library
from mylib.runtime.guards import gate


class Backend:
    __name__ = "mylib"
    compiles_in_order = False
    """Whether a graph's parts are compiled from first to last, as a report lists them."""

    def __init__(self) -> None:
        self._compiled_code: weakref.WeakValueDictionary[int, CodeType] = (
            weakref.WeakValueDictionary()
        )
        self._inductors: list[Any] = []

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours, theirs = split(options)
        inductor = torch_private.inductor_settings(mode or ours.mode, theirs)
        if inductor not in self._inductors:
            self._inductors.append(inductor)
        if theirs.get("freezing") and not torch_private.is_freezing():
            warn_once(
                "The option `freezing` alone freezes nothing. "
                "Set torch._inductor.config.freezing = True before compiling."
            )
        if code := torch_private.code_being_compiled():
            self._compiled_code[id(code)] = code
        if problem := _cannot_compile(example_inputs):
            if ours.strict:
                raise problem
            warn_once(str(problem))
            return module.forward
        if _is_on_cpu(example_inputs):
            builds.spare_inductors_probes()
            library.start_building()
        floats.settle(module)
        equal_sizes.unify(module.graph)
        backup = torch_private.Backup(module)
        try:
            work = functools.partial(self._unpadded, ours, module, example_inputs, inductor.config)
            compiled = interpreter.tuned_for_compiling(work)
        except Exception:  # plain Inductor gets the module next
            backup.restore()
            torch_private.forget_traced_regions()
            raise
        if _is_on_cpu(example_inputs):
            memory.release_freed()
            gate.install()
            torch_private.omit_pregraph_range()
        return overrides.switched_off(compiled, module, example_inputs)

    def _unpadded(
        self,
        options: Options,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        config: dict[str, Any],
    ) -> Callable[..., Any]:
        is_wanted = options.unpad and _is_on_cpu(inputs) and bool(options.ops())
        if is_wanted and (unpadded := unpadding.plan(module, inputs, config)):
            notes = unpadded.notes()
            try:
                compiled = self._compile_graph(options, *unpadded.rewrite(), config)
            finally:
                is_general = unpadded.holds_for_any_count()
            if is_general:
                self.remark(notes)
                return unpadded.around(compiled)
        return self._compile_graph(options, module, inputs, config)

    def _compile_graph(
        self,
        options: Options,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        config: dict[str, Any],
    ) -> Callable[..., Any]:
        if _is_on_cpu(inputs) and not _has_symbols(inputs):
            config = torch_private.with_short_loops_serial(config)
        confirmed: defaultdict[Stage, Answers] = defaultdict(dict)

        def compile_part(part: fx.GraphModule, values: Sequence[Any]) -> Code:
            def attempt() -> Code:
                compilation = Compilation(options, part, values, config, confirmed)
                run = self.compile(compilation, part, values, config)
                records.note(compilation.record, {})
                reuse = functools.partial(self.reuse, compilation)
                return Code(run, compilation.planner.interface, reuse)

            return floats.compiled_once(part, attempt)

        if (found := layers.find(module, config)) is None:
            code = compile_part(module, inputs)
            is_ours_alone = whole.why_by_settings(module, config) is None
            return unwrapped(code.run, code.interface if is_ours_alone else None, len(inputs))
        overlaps = _is_on_cpu(inputs)
        with torch_private.building_in_background() if overlaps else contextlib.nullcontext():
            return found.compile(inputs, compile_part, self.compiles_in_order)

    def compile(
        self,
        compilation: Compilation,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        config: dict[str, Any],
        lower: Callable[..., Any] = torch_private.lower_with_inductor,
    ) -> Callable[..., Any]:
        """A whole graph, or a part of one."""
        lower = functools.partial(compilation.lower, lower)
        hooks = compilation.hooks(config)
        return compilation.planner.compile(
            lambda: torch_private.compile_graph(module, example_inputs, lower, hooks)
        )

    def reuse(self, compilation: Compilation, places: dict[Place, Place]) -> bool:
        """Whether a compiled part may serve an equal one, whose nodes are at other places."""
        records.note(compilation.record, places)
        return True

    def remark(self, notes: list[str]) -> None:
        """About a whole graph that has just been compiled."""
        records.remark(notes)

    def forget(self) -> None:
        """Makes Dynamo compile again whatever this backend compiled."""
        for code in list(self._compiled_code.values()):
            torch_private.forget_compiled(code)
        self._compiled_code.clear()

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        while self._inductors:
            self._inductors.pop().reset()


def _is_on_cpu(inputs: Sequence[Any]) -> bool:
    return all(x.device.type == "cpu" for x in inputs if isinstance(x, torch.Tensor))


def _has_symbols(inputs: Sequence[Any]) -> bool:
    return any(isinstance(x, torch.SymInt) for x in inputs)


def _cannot_compile(inputs: Sequence[Any]) -> BuildError | None:
    """On the CPU, Inductor needs a C++ compiler too. It knows some that we do not, such as MSVC."""
    if _is_on_cpu(inputs):
        try:
            toolchain.compiler()
        except BuildError as problem:
            return None if torch_private.inductor_has_compiler() else problem
    return None


backend = Backend()
live.on_change(backend.forget)  # Dynamo's cache does not know about the ops
primitives.on_change(backend.forget)
