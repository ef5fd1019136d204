"""Expressions for the interpreter in steps.h, which runs one primitive at a time over a block.

So a new expression needs no compiler. A kernel asks once for each text, through the dispatcher.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from pathlib import Path

import torch

from mylib.registry.cpp.parts import Part
from mylib.registry.cpp.source import KIT, sources
from mylib.registry.steps import primitives
from mylib.registry.steps.derivatives import differentiated
from mylib.registry.steps.expression import INPUTS, Expression, Step, step
from mylib.registry.steps.meaning import CASTS
from mylib.registry.steps.primitives import ARGUMENTS, Primitive

_NUMBER, _INPUT, _CALL = range(3)  # as `Instruction::Kind`
_EXPORT = """
#line 1 "the primitive {name}"
static MYLIB_INLINE Vec primitive_{name}({parameters}) {{ return {cpp}; }}
MYLIB_PRIMITIVE({name}, {arity})
"""

# Kernels keep their programs for as long as this stays the same.
_epoch = ctypes.c_int64()


def _forget() -> None:
    _epoch.value += 1


primitives.on_change(_forget)


@functools.cache
def _part(together: tuple[Primitive, ...]) -> Part:
    exports = "".join(
        _EXPORT.format(
            name=p.name,
            arity=p.arity,
            parameters=", ".join(f"Vec {name}" for name in ARGUMENTS[: p.arity]),
            cpp=p.cpp,
        )
        for p in together
    )
    label = f"the primitive {together[0].name}" + " and others" * (len(together) > 1)
    return Part(KIT / "mylib" / "primitive.h", f"namespace mylib {{{exports}}}", label)


def parts() -> list[Part]:
    return list(dict.fromkeys(_part(primitives.declared_with(p)) for p in primitives.table()))


def is_included_by(source: Path) -> bool:
    """Whether that file's kernels may call the `parts`."""
    return KIT / "mylib" / "steps.h" in sources(source)


def address(name: str) -> int:
    """Of the primitive's loop. Builds if need be, and raises `BuildError`."""
    together = primitives.declared_with(primitives.named(name))
    return _part(together).address(f"mylib_primitive_{name}")


def _program(text: str, by: Sequence[str]) -> list[int]:
    """Four numbers for `Program` in steps.h, and then eight for each `Instruction`."""
    expression = differentiated(text, by)
    last = expression.outputs[0].name
    cast = 1 + list(CASTS).index(last) if last in CASTS else 0
    is_identity = expression.outputs == (step("x"),)
    head = ctypes.addressof(_epoch), _epoch.value, cast, int(is_identity)
    return [*head, *itertools.chain(*_instructions(expression))]


def _instructions(expression: Expression) -> list[list[int]]:
    # A result is computed at the block's full size, so each needs a call of its own.
    results: list[Step] = []
    for output in expression.outputs:
        while not output.args or output in results:
            output = step("float32", output)
        results.append(output)
    order = Expression(*results).steps
    last_use = {arg: value for value in order for arg in value.args}
    registers: dict[Step, int] = {}
    instructions = []
    for value in order:
        register = next(r for r in itertools.count() if r not in registers.values())
        if value.args:
            kind, what = _CALL, address(value.name)
        elif value.name == "number":
            kind, what = _NUMBER, struct.unpack("i", struct.pack("f", value.number))[0]
        else:
            kind, what = _INPUT, INPUTS.index(value.name)
        args = [registers[arg] for arg in value.args]
        result = results.index(value) if value in results else -1
        instructions.append([kind, what, register, result, len(args), *[*args, 0, 0, 0][:3]])
        registers[value] = register
        for arg in set(value.args).difference(results):
            if last_use[arg] is value:
                del registers[arg]
    return instructions


_library = torch.library.Library("mylib_runtime", "FRAGMENT")
_library.define("program(str steps, str[] by) -> int[]")
_library.impl("program", _program, "CompositeExplicitAutograd")
