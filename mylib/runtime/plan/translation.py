"""Reading the `call` function of Inductor's wrapper as a plan. Nothing of it is executed."""

from __future__ import annotations

import ast
import builtins
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mylib.runtime import torch_private
from mylib.runtime.plan import ops
from mylib.runtime.plan.builder import Builder
from mylib.runtime.plan.instructions import (
    NO_SLOT,
    Allocate,
    Check,
    CheckAlignment,
    Inexpressible,
    Kind,
    Loop,
    Mark,
    Measure,
    Operation,
    Program,
    Value,
    Word,
)
from mylib.runtime.plan.values import Buffer, Given, Integer, Slots, View

_MOST_LOOP_ARGUMENTS = 512  # as in loops.h
_SHOWN = 100
_ARITHMETIC = {
    ast.Add: Operation.ADD,
    ast.Sub: Operation.SUBTRACT,
    ast.Mult: Operation.MULTIPLY,
    ast.FloorDiv: Operation.FLOOR_DIVIDE,
    ast.Mod: Operation.REMAINDER,
}
_LESS = {ast.Lt: Operation.LESS, ast.LtE: Operation.LESS_OR_EQUAL}
_GREATER = {ast.Gt: Operation.LESS, ast.GtE: Operation.LESS_OR_EQUAL}
_SYMBOLIC = (Given, Integer, Buffer, View)


def translate(wrapper: torch_private.Wrapper) -> Program:
    """Raises `Inexpressible`."""
    module = ast.parse(wrapper.source)
    calls = [x for x in ast.walk(module) if isinstance(x, ast.FunctionDef) and x.name == "call"]
    if len(calls) != 1:
        raise Inexpressible("Inductor's wrapper has no single `call`")
    translation = _Translation(wrapper, _loops(module))
    for statement in calls[0].body:  # the lines that prepare a branch would hide the cause
        if isinstance(statement, ast.If | ast.While | ast.For):
            raise _at(statement, "it branches or loops")
    for statement in calls[0].body:
        try:
            if (program := translation.run(statement)) is not None:
                return program
        except Inexpressible as problem:
            raise _at(statement, str(problem)) from None
    raise Inexpressible("Inductor's wrapper returns nothing")


def _at(statement: ast.stmt, reason: str) -> Inexpressible:
    line = ast.unparse(statement).partition("\n")[0][:_SHOWN]
    return Inexpressible(f"{reason}, at `{line}`")


@dataclass(frozen=True)
class _LoopSource:
    parameters: list[str]
    """Their C++ types."""
    is_parallel: bool


def _loops(module: ast.Module) -> dict[str, _LoopSource]:
    found = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"), args)):
                parameters, code = map(ast.literal_eval, args)
                found[name] = _LoopSource(parameters, torch_private.starts_threads(code))
    return found


@dataclass(frozen=True)
class _Extents:
    """`tensor.size()` or `tensor.stride()`."""

    tensor: Any
    is_stride: bool


@dataclass(frozen=True)
class _Range:
    name: str


class _Translation:
    def __init__(self, wrapper: torch_private.Wrapper, loops: dict[str, _LoopSource]) -> None:
        self._wrapper, self._loops = wrapper, loops
        self._builder = Builder()
        self._slots = Slots(self._builder)
        self._names: dict[str, Any] = {}
        self._arity = 0
        self._helpers: dict[str, Callable[..., Any]] = {
            "empty_strided_cpu": self._allocate,
            "reinterpret_tensor": self._reinterpret,
            "assert_size_stride": self._check_layout,
            "assert_size_stride_grouped": self._check_layouts,
            "assert_tensor_metadata": self._check,
            "assert_alignment": self._check_alignment,
            "max": functools.partial(self._reduce, Operation.MAXIMUM),
            "min": functools.partial(self._reduce, Operation.MINIMUM),
            "device": torch.device,
            "float": _constant_float,
        }

    def run(self, statement: ast.stmt) -> Program | None:
        match statement:
            case ast.Assign([ast.Tuple(names)], ast.Name("args")):
                self._arity = len(names)
                self._names |= {ast.unparse(x): Given(index) for index, x in enumerate(names)}
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("args"), "clear"))) | ast.Delete():
                pass  # the builder finds each last use
            case ast.Assign([ast.Name(name)], value):
                self._names[name] = self._evaluate(value)
            case ast.Expr(value):
                self._evaluate(value)
            case ast.Return(ast.Tuple(results)):
                outputs = self._outputs([*map(self._evaluate, results)])
                return self._builder.program(self._arity, outputs, frees_inputs=True)
            case _:
                raise Inexpressible("it has a statement that a plan lacks")
        return None

    def _outputs(self, results: list[Any]) -> list[Value]:
        if len(results) != len(self._wrapper.are_tensors):
            raise Inexpressible("the kinds of its results are not known")
        return [*map(self._slots.output, results, self._wrapper.are_tensors)]

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._lookup(name)
            case ast.Tuple(members) | ast.List(members):
                return [*map(self._evaluate, members)]
            case ast.Attribute(owner, name):
                return _attribute(self._evaluate(owner), name)
            case ast.Subscript(owner, ast.Constant(int(index))):
                return self._item(self._evaluate(owner), index)
            case ast.Call(function, args, keywords) if all(x.arg for x in keywords):
                kwargs = {str(x.arg): self._evaluate(x.value) for x in keywords}
                return self._call(function, [*map(self._evaluate, args)], kwargs)
            case ast.UnaryOp(ast.USub(), operand):
                value = self._evaluate(operand)
                is_constant = isinstance(value, int | float)
                return -value if is_constant else self._compute(Operation.SUBTRACT, 0, value)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if power > 0:
                return self._reduce(Operation.MULTIPLY, *[self._evaluate(left)] * power)
            case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
                return self._apply(_ARITHMETIC[type(operator)], left, right)
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _LESS:
                return self._apply(_LESS[type(comparison)], left, right)
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _GREATER:
                return self._apply(_GREATER[type(comparison)], right, left)
        raise Inexpressible("it computes in Python")

    def _lookup(self, name: str) -> Any:
        for scope in (self._names, self._wrapper.scope, vars(builtins)):
            if name in scope:
                return scope[name]
        raise Inexpressible(f"`{name}` is not defined")

    def _item(self, owner: Any, index: int) -> Any:
        if isinstance(owner, _Extents):
            tensor, result = self._slots.tensor(owner.tensor), self._builder.new(Kind.INTEGER)
            self._builder.add(Measure(result, tensor, index, owner.is_stride), [tensor])
            return Integer(result)
        if not isinstance(owner, list | ops.Results):
            raise Inexpressible("it indexes in Python")
        return owner[index]

    def _call(self, function: ast.expr, args: list[Any], kwargs: dict[str, Any]) -> Any:
        match function:
            case ast.Name(name) if name in self._loops and not kwargs:
                return self._loop(name, args)
            case ast.Name(name) if name in self._helpers:
                return self._helpers[name](*args, **kwargs)
            case ast.Attribute(ast.Name(owner), method) if owner in self._names:
                return self._method(self._names[owner], method, args, kwargs)
        target = self._evaluate(function)
        if target is torch_private.ProfilerRange:
            return _Range(*args)
        if (op := torch_private.op_behind(target)) is None:
            raise Inexpressible("it calls a Python function")
        return ops.call(self._builder, self._slots, op, args, kwargs)

    def _method(self, owner: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        match owner, name:
            case _Range(), "__enter__" | "__exit__":
                return self._builder.add(Mark(owner.name if name == "__enter__" else ""))
            case _, "size" | "stride" if not args:
                return _Extents(owner, name == "stride")
            case _, "copy_":
                op = torch.ops.aten.copy_.default
                return ops.call(self._builder, self._slots, op, [owner, *args], kwargs)
            case _, "item":
                raise Inexpressible("it reads a number from a tensor")
        raise Inexpressible("it calls a Python method")

    def _apply(self, operation: Operation, left: ast.expr, right: ast.expr) -> Integer:
        return self._compute(operation, self._evaluate(left), self._evaluate(right))

    def _reduce(self, operation: Operation, *values: Any) -> Any:
        return functools.reduce(functools.partial(self._compute, operation), values)

    def _compute(self, operation: Operation, left: Any, right: Any) -> Integer:
        return Integer(self._builder.computed(operation, *map(self._slots.integer, (left, right))))

    def _allocate(self, sizes: Any, strides: Any, dtype: torch.dtype) -> Buffer:
        layout, result = self._slots.layout(sizes, strides), self._builder.new(Kind.TENSOR)
        self._builder.add(Allocate(result, layout, ops.with_dtype(dtype)))
        return Buffer(result)

    def _reinterpret(self, base: Any, sizes: Any, strides: Any, offset: Any = 0) -> View:
        start, added = self._slots.address(base), self._slots.integer(offset)
        if start.integer != self._slots.integer(0):
            added = self._builder.computed(Operation.ADD, start.integer, added)
        return View(start.tensor, self._slots.layout(sizes, strides), added)

    def _check(self, value: Any, sizes: Any, strides: Any, dtype: Any, origin: str = "") -> None:
        layout, tensor = self._slots.layout(sizes, strides), self._slots.tensor(value)
        self._builder.add(Check(tensor, layout, dtype and ops.with_dtype(dtype), origin), [tensor])

    def _check_layout(self, value: Any, sizes: Any, strides: Any, origin: str = "") -> None:
        self._check(value, sizes, strides, None, origin)

    def _check_layouts(self, values: Any, sizes: Any, strides: Any, origin: str = "") -> None:
        for each in zip(values, sizes, strides, strict=True):
            self._check(*each, None, origin)

    def _check_alignment(self, value: Any, alignment: int, origin: str = "") -> None:
        tensor = self._slots.tensor(value)
        self._builder.add(CheckAlignment(tensor, alignment, origin), [tensor])

    def _loop(self, name: str, args: list[Any]) -> None:
        if len(args) > _MOST_LOOP_ARGUMENTS:
            raise Inexpressible(f"a loop has over {_MOST_LOOP_ARGUMENTS} arguments")
        source = self._loops[name]
        words = [self._word(*pair) for pair in zip(source.parameters, args, strict=True)]
        function = torch_private.address_of_loop(self._wrapper.scope[name])
        if function is None:
            raise Inexpressible("a loop is not a C function")
        tensors = [x.tensor for x in words if x.tensor != NO_SLOT]
        self._builder.add(Loop(function, words, source.is_parallel), tensors)

    def _word(self, parameter: str, value: Any) -> Word:
        if parameter.endswith("*"):
            return self._slots.address(value)
        if parameter.removeprefix("const ") != "int64_t":
            raise Inexpressible(f"a loop takes a {parameter}")
        return Word(NO_SLOT, self._slots.integer(value))


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, (*_SYMBOLIC, torch.Tensor, types.NoneType)) or not hasattr(owner, name):
        raise Inexpressible(f"it reads the attribute `{name}`")
    return getattr(owner, name)


def _constant_float(value: Any) -> float:
    if isinstance(value, _SYMBOLIC):
        raise Inexpressible("it computes with floats in Python")
    return float(value)
