"""`mylib.check`: verifying an op from its declaration alone."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from rich.console import Console
from rich.progress import track

from mylib.registry.declare import catalog
from mylib.registry.declare.op import Companion, FusedOp
from mylib.registry.definition import examples
from mylib.registry.definition.kernel import Kernel
from mylib.registry.host import machine
from mylib.registry.lists import spread
from mylib.registry.schema.signature import tensors_in
from mylib.tools.check import backward, features, masks, values
from mylib.tools.check.inputs import Case, derived, resampled
from mylib.tools.check.results import Checked, CheckedOps, Declined, Fault, summary

_FLOATS = ("float32", "bfloat16", "float16", "float64")


def check(op: FusedOp | str) -> Checked:
    """Runs every kernel of the op on inputs derived from its examples, against float64.

    Print the result, or read `.ok` and `.failures`. CUDA kernels need a GPU or interpreter mode.
    """
    op = catalog.find(op if isinstance(op, str) else _declared_name(op))
    if op.gradient is None:
        op = catalog.find(op.implementation.name)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
        return _Checker(op).run()


def check_all(ops: list[FusedOp]) -> CheckedOps:
    console = Console(stderr=True)
    shown = track(ops, "checking", console=console, transient=True, disable=not console.is_terminal)
    return CheckedOps(ops=[check(op) for op in shown])


def _declared_name(op: object) -> str:
    if isinstance(op, Companion) or not isinstance(op, FusedOp):
        raise TypeError(f"check takes what @mylib.fused_op returned, or an op's name, not {op!r}.")
    return op.name


@contextlib.contextmanager
def _outside_interpreter_mode() -> Iterator[None]:
    was_on = machine.interpreting()
    if was_on:
        os.environ["MYLIB_INTERPRET"] = "0"
    try:
        yield
    finally:
        if was_on:
            os.environ["MYLIB_INTERPRET"] = "1"


class _Checker:
    def __init__(self, op: FusedOp) -> None:
        self._op = op
        self._result = Checked(op=op.name)
        self._examples = [
            Case(op.spec, "none", f"example {number}", arguments)
            for number, arguments in enumerate(op.examples(), 1)
        ]

    def run(self) -> Checked:
        op = self._op
        for kernel in op.kernels:
            self._kernel(kernel, f"kernel {kernel.spec.name}", self._values)
        if op.gradient is not None and self._result.ok:
            self._sweep(
                "the backward", _FLOATS[:1], functools.partial(self._gradients, None, "cpu")
            )
        for member, role in ((op.saving, "saving"), (op.gradient, "backward")):
            for kernel in member.kernels if member and self._result.ok else ():
                self._kernel(kernel, f"{role} kernel {kernel.spec.name}", self._gradients)
        if self._result.ok:  # otherwise these would only repeat the fault
            self._features("cuda" if torch.cuda.is_available() and self._has("cuda") else "cpu")
        return self._result

    def _has(self, device: str) -> bool:
        return any(kernel.spec.device == device for kernel in self._op.kernels)

    def _kernel(self, kernel: Kernel, subject: str, test: Callable[..., None]) -> None:
        interpreted = kernel.spec.device == "cuda" and machine.interpreting()
        device = "cpu" if interpreted else kernel.spec.device
        if device == "cuda" and not torch.cuda.is_available():
            self._result.skipped.append(f"{subject}: there is no GPU, and interpreter mode is off")
            return
        dtypes = kernel.spec.dtypes or _FLOATS
        if interpreted:  # which multiplies bfloat16 wrongly
            dtypes = tuple(dtype for dtype in dtypes if dtype != "bfloat16")
        # The other pass of a training step must come from the same device.
        with contextlib.nullcontext() if interpreted else _outside_interpreter_mode():
            self._sweep(subject, dtypes, functools.partial(test, kernel, device))
        if subject not in self._result.trials:
            cause = "it supports none of them. Add an example that it takes"
            self._result.fail(subject, "never ran", "the examples and all derived inputs", cause)

    def _sweep(
        self, subject: str, dtypes: tuple[str, ...], test: Callable[[str, Case], None]
    ) -> None:
        """Derived inputs follow only an example that passed, so that a failure has one cause."""
        types = [getattr(torch, name) for name in dtypes]
        floats = [dtype for dtype in types if dtype.is_floating_point]
        for example in self._examples:
            first = tensors_in(example.values)[0]
            if first.is_floating_point() and floats and first.dtype not in floats:
                example = replace(example, values=examples.converted(example.values, floats[0]))
            failures = sum(failure.count for failure in self._result.failures)
            test(subject, example)
            if failures == sum(failure.count for failure in self._result.failures):
                for case in (*derived(example, floats), *masks.derived(self._op, example)):
                    test(subject, resampled(self._op, case) if case.change == "size" else case)

    def _values(self, kernel: Kernel, device: str, subject: str, case: Case) -> None:
        with self._trial(subject, case):
            values.judge(self._op, kernel, case, device)

    def _gradients(self, kernel: Kernel | None, device: str, subject: str, case: Case) -> None:
        """Of all inputs together, and on the examples of each alone."""
        # Equal formulas spread NaN differently through gradients, and a hidden row may give NaN.
        if case.change in ("not finite", "mask"):
            return
        names = [
            n
            for n in backward.differentiable(self._op, case.original or case)
            if spread(case.values)[n] is not None
        ]
        alone = [[name] for name in names] if case.change == "none" and len(names) > 1 else []
        ever_fewer = [names[:count] for count in range(len(names), 0, -1)]
        for candidates in (ever_fewer, *([subset] for subset in alone)):
            with self._trial(subject, case):
                backward.judge_first(self._op, kernel, case, device, candidates)

    def _features(self, device: str) -> None:
        op, first = self._op, self._examples[0]
        tests: dict[str, Callable[[], None]] = {
            "opcheck": lambda: features.opcheck(op, first, device),
            "dynamic shapes": lambda: features.dynamic_shapes(op, first, device),
            "export": lambda: features.export(op, first, device),
            "vmap": lambda: features.vmap(op, first, device),
        }
        for index, spelling in enumerate(op.spellings if op.spec.match else ()):
            name = f"pattern {index}" if index else "the reference as a pattern"
            tests[name] = functools.partial(features.pattern, op, spelling, self._examples, device)
        for subject, test in tests.items():
            with self._trial(subject, first):
                test()

    @contextlib.contextmanager
    def _trial(self, subject: str, case: Case) -> Iterator[None]:
        """Notes whatever the body raises as a failure."""
        try:
            yield
        except Declined:
            return
        except Fault as fault:
            self._result.fail(subject, fault.kind, str(case), fault.cause)
        except Exception as problem:
            self._result.fail(subject, "raises", str(case), summary(problem))
        self._result.trials[subject] = self._result.trials.get(subject, 0) + 1
