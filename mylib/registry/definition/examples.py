"""An op's example arguments, and what running the reference on them proves at declaration."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from mylib.registry import torch_private
from mylib.registry.errors import DeclarationError
from mylib.registry.lists import gathered, spread
from mylib.registry.schema.signature import (
    Arguments,
    as_tuple,
    bind,
    invoke,
    map_tensors,
    tensors_in,
)
from mylib.registry.schema.specs import OpSpec, ParameterSpec

Examples: TypeAlias = Callable[[], Iterable[Sequence[Any] | Mapping[str, Any]]]

_HOW = "Pass `examples=lambda: [(argument, ...), ...]` with arguments that the reference accepts."


def draw(spec: OpSpec, examples: Examples | None) -> list[Arguments]:
    """The same values on every call, and the user's random stream stays where it was."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        if examples is None:
            return [{p.name: _guess(p) for p in spec.parameters}]
        return [
            bind(spec, (), example) if isinstance(example, Mapping) else bind(spec, example, {})
            for example in examples()
        ]


def variants(
    spec: OpSpec,
    examples: list[Arguments],
    probe: Callable[[int], float],
    aspect: Callable[[torch.Tensor], Hashable],
) -> list[Arguments]:
    """The examples with every choice, and with and without each optional argument.

    A float is `probe` of its position. Tensors count as equal if their `aspect` is.
    """
    shown = {name for example in examples for name, x in example.items() if x is not None}
    distinct: dict[Hashable, Arguments] = {}
    for example in examples:
        options = [_values(p, probe(i), example, shown) for i, p in enumerate(spec.parameters)]
        for values in itertools.product(*options):
            variant = dict(zip(example, values, strict=True))
            distinct.setdefault(tuple(map_tensors(aspect, variant).values()), variant)
    return list(distinct.values())


def _values(
    parameter: ParameterSpec, probe: float, example: Arguments, shown: set[str]
) -> list[Any]:
    value = example[parameter.name]
    if parameter.choices:
        values: list[Any] = list(parameter.choices)
    elif parameter.kind == "float":
        values = [probe]
    elif value is not None or parameter.name in shown:
        values = [value]
    elif parameter.kind == "tensor":  # no example shows it: most often it is a weight or a bias
        first = tensors_in(example)[0]
        values = [first.new_empty(first.shape[-1:])]
    else:
        values = [0 if parameter.traits.schema == "int" else _sample(parameter)]
    return [*values, None] if parameter.optional else values


def resized(example: Arguments, sizes: Mapping[int, int]) -> Arguments:
    """Every axis whose size is a key gets that value. Elements are drawn from the example's own."""
    generator = torch.Generator().manual_seed(0)

    def resize(x: torch.Tensor) -> torch.Tensor:
        shape = tuple(sizes.get(size, size) for size in x.shape)
        if shape == x.shape or x.numel() == 0:
            return x.new_zeros(shape) if shape != x.shape else x
        picks = torch.randint(x.numel(), shape, generator=generator, device="cpu")
        return x.flatten()[picks.to(x.device)]

    return map_tensors(resize, example)


def with_own_samples(
    spec: OpSpec, supply: Callable[..., Any] | None, arguments: Arguments
) -> Arguments:
    """What `supply` replaces keeps its shape, dtype and device, but not always its strides."""
    if supply is None:
        return arguments
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        supplied = invoke(supply, spec, arguments)
    if not isinstance(supplied, Mapping):
        raise DeclarationError(f"{spec.name}: `samples` must return a dict of tensors by name.")
    entries = spread(arguments)
    for key, values in spread(supplied).items():
        like = entries.get(key)
        if key in entries and not isinstance(like, torch.Tensor) and like in (None, ()):
            continue  # this call lacks the tensor
        if not isinstance(like, torch.Tensor) or getattr(values, "shape", None) != like.shape:
            raise DeclarationError(
                f"{spec.name}: `samples` gives `{key}`, but the op was given no tensor of that "
                "name and shape."
            )
        entries[key] = values.to(like, copy=True)
    return gathered(entries)


def converted(example: Arguments, dtype: torch.dtype) -> Arguments:
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, example)


def sizes_in(example: Arguments) -> list[int]:
    return sorted({size for x in tensors_in(example) for size in x.shape})


def _guess(parameter: ParameterSpec) -> Any:
    if parameter.required or parameter.holds_tensors:
        return parameter.choices[0] if parameter.choices else _sample(parameter)
    return parameter.default


def _sample(parameter: ParameterSpec) -> Any:
    kind = parameter.traits
    return (
        [kind.sample() for _ in range(parameter.length or 2)] if kind.container else kind.sample()
    )


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """Ops are declared on import, and a child forked after OpenMP has started threads hangs."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


@on_one_thread()
def prove(spec: OpSpec, reference: Callable[..., Any], examples: Examples | None) -> None:
    """Raises unless the reference runs, mutates nothing and returns what it says."""
    try:
        drawn = draw(spec, examples)
    except Exception as problem:
        raise DeclarationError(f"{spec.name}: bad examples ({problem}). {_HOW}") from problem
    if not drawn:
        raise DeclarationError(f"{spec.name}: the examples are empty. {_HOW}")
    for arguments in drawn:
        _prove_on(spec, reference, spread(arguments))


def _prove_on(spec: OpSpec, reference: Callable[..., Any], arguments: Arguments) -> None:
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        copies = {k: v.clone() for k, v in arguments.items() if isinstance(v, torch.Tensor)}
        random_state = torch.get_rng_state()
        try:
            outputs = as_tuple(invoke(reference, spec, gathered(arguments | copies)))
        except Exception as problem:
            raise DeclarationError(
                f"{spec.name}: the reference fails on its examples ({problem}). {_HOW}"
            ) from problem
        if not torch.equal(random_state, torch.get_rng_state()):
            raise DeclarationError(
                f"{spec.name}: the reference draws random numbers. Take them as a tensor argument."
            )
    for name, copy in copies.items():
        # A write through `.data` leaves the version counter alone.
        if torch_private.was_written(copy) or not torch.allclose(copy, arguments[name], 0, 0, True):
            raise DeclarationError(
                f"{spec.name}: the reference mutates its argument `{name}`. "
                "Use out-of-place operations, such as `x + y` for `x += y`."
            )
    if len(outputs) != spec.outputs or not all(isinstance(y, torch.Tensor) for y in outputs):
        kinds = ", ".join(type(output).__name__ for output in outputs)
        raise DeclarationError(
            f"{spec.name}: the reference returns ({kinds}), but is annotated to return "
            f"{spec.outputs} tensor(s). Correct one of the two."
        )
