"""Holding a site against the nodes that it would replace.

Both sides run on the same samples, in float64, so that a difference is one of meaning and not of
rounding. Only a cast to less than the site's own precision is carried out: that rounding is meant.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx

from mylib.compile_backend import guards, torch_private
from mylib.compile_backend.confirm.bits import Compared
from mylib.compile_backend.confirm.subgraph import Scene, Subgraph
from mylib.compile_backend.form import ties
from mylib.compile_backend.form.normalize import short_name
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.report.decisions import source_line
from mylib.compile_backend.rewrite.rewriter import Rewriter
from mylib.compile_backend.select.selector import Choice
from mylib.numerics.gradients import gradients
from mylib.registry.definition import library_calls, nested
from mylib.registry.definition.kernel import dtype_name
from mylib.registry.definition.matcher import holds
from mylib.registry.errors import warn_once
from mylib.registry.schema.signature import as_tuple, tensors_in

Answers: TypeAlias = dict[str, tuple[bool, str]]
"""For each site that was run: whether it stands, and what the report should say."""


@dataclass(frozen=True)
class _Distribution:
    spread: Callable[[Tensor], Tensor]
    tolerance: float
    """Of a result's norm. Constants need only agree as float32 tells them apart."""
    with_gradients: bool = False


_DISTRIBUTIONS = (
    _Distribution(lambda noise: noise, 1e-5, with_gradients=True),
    _Distribution(lambda noise: noise.abs() / 64, 1e-5),  # an epsilon shows, and a root has a value
    _Distribution(lambda noise: noise * 16, 1e-3),  # a clamp or a cap shows
)
_WHOLE = _Distribution(lambda noise: (noise * 8).round(), 1e-3)  # values tie


class _Differs(Exception):
    pass


class _Inexact(_Differs):
    """In the last bit, so no matcher is at fault."""


class _CannotRun(Exception):
    pass


class Confirmer:
    """Equal layers are confirmed once."""

    def __init__(self, rewriter: Rewriter, answers: Answers) -> None:
        self._rewriter, self._answers = rewriter, answers

    def __call__(self, site: Site, choice: Choice) -> Choice:
        subgraph = Subgraph(site, self._rewriter)
        if (key := subgraph.key()) not in self._answers:
            self._answers[key] = _confirm(subgraph)
        stands, remark = self._answers[key]
        return replace(choice, remark=remark) if stands else Choice(None, remark)


def _confirm(subgraph: Subgraph) -> tuple[bool, str]:
    site, symbols = subgraph.site, subgraph.symbols()
    assert site.match is not None
    try:
        remark = _compare(subgraph, Scene({}), _DISTRIBUTIONS)
    except _Differs as difference:
        if not site.match.proved and not isinstance(difference, _Inexact):
            file, line = source_line(min(site.work))
            warn_once(
                f"A matcher or pattern of {site.op.name} is wrong about {file}:{line}, so Inductor "
                f"runs that: {difference}."
            )
        return False, f"it is not confirmed: {difference}"
    except _CannotRun as obstacle:
        # A trace proves values. It knows nothing of gradients, or of other values of a number.
        return site.match.proved and not symbols and not subgraph.trained, str(obstacle)
    if symbols:
        # The match was made at the numbers' present values. It must hold at others too.
        others = {
            symbol: value * (2 + index) if symbol.is_integer else (value + 0.11) / (1.7 + index)
            for index, (symbol, value) in enumerate(symbols.items())
        }
        try:
            _compare(subgraph, Scene(others), _DISTRIBUTIONS[:1])
        except (_Differs, _CannotRun):
            return False, "a number in it changes from call to call, and the op cannot follow that"
    return True, remark


def _compare(subgraph: Subgraph, scene: Scene, distributions: Sequence[_Distribution]) -> str:
    """Raises unless both sides agree. Gives a remark for the report."""
    own = _own_dtypes(subgraph.site)
    if subgraph.fits(scene):
        _compare_at(subgraph, scene, distributions, own)
        return ""
    for smaller in subgraph.smaller(scene):
        with contextlib.suppress(_Differs, _CannotRun):  # the resizing itself may be the cause
            _compare_at(subgraph, smaller, distributions, own)
            return "it is too large to confirm, and was confirmed at smaller sizes"
    raise _CannotRun("it is too large to confirm, and no smaller version was confirmed")


def _own_dtypes(site: Site) -> set[torch.dtype]:
    """The float types of the op's first operand and its outputs, which must be the graph's."""
    with torch_private.fake_mode_of(site.work), guards.no_guards(), torch.no_grad():
        fakes = {name: operands.fake_value(recipe) for name, recipe in site.recipes.items()}
        try:
            outputs = as_tuple(site.op.registration.fake(fakes))[: len(site.outputs)]
        except Exception as problem:
            raise _Differs(f"the op refuses the operands ({_summary(problem)})") from problem
    for output, node in zip(outputs, site.outputs, strict=True):
        if output.dtype != (wanted := node.meta["val"].dtype):
            raise _Differs(
                f"the op gives {dtype_name(output.dtype)}, the graph {dtype_name(wanted)}"
            )
    return {x.dtype for x in (tensors_in(fakes)[0], *outputs) if x.is_floating_point()}


def _compare_at(
    subgraph: Subgraph, scene: Scene, distributions: Sequence[_Distribution], own: set[torch.dtype]
) -> None:
    def widened(dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if any(holds(dtype, least) for least in own) else dtype

    with torch_private.outside_tracing(), torch.inference_mode(False), torch.random.fork_rng([]):
        noise = _noise(subgraph, scene)
        has_ties = any(map(ties.jumps, subgraph.steps))
        for distribution in [*distributions, _WHOLE] if has_ties else distributions:
            try:
                _compare_on(subgraph, scene, noise, distribution, widened)
            except (_Differs, _CannotRun):
                # A reference may ask for a dtype's limits, or hold a float32 constant. Then the
                # sides must agree in their own dtypes.
                ulp = max((torch.finfo(dtype).eps for dtype in own), default=0.0)
                _compare_on(
                    subgraph, scene, noise, replace(distribution, tolerance=ulp), lambda d: d
                )
        if has_ties:
            _compare_bits(subgraph, scene, noise)


def _compare_bits(subgraph: Subgraph, scene: Scene, noise: dict[fx.Node, Tensor]) -> None:
    """In the site's own dtypes, and on whole numbers, so that sums are exact."""
    values = _drawn(subgraph, noise, _WHOLE, lambda dtype: dtype)
    theirs = Compared(values.values())
    with torch.no_grad(), nested.spelled_out():
        try:
            with theirs.watching:
                subgraph.run_nodes(scene, values)
            ours = Compared(values.values())  # an operand may be a view that the nodes have made
            with ours.watching:
                subgraph.run_op(scene, values)
        except Exception as problem:
            raise _Inexact(f"it fails on values that tie ({_summary(problem)})") from problem
    if not theirs.is_within(ours):
        raise _Inexact("the op does not compute what it compares or rounds as the graph does")


def _drawn(
    subgraph: Subgraph,
    noise: dict[fx.Node, Tensor],
    distribution: _Distribution,
    convert: Callable[[torch.dtype], torch.dtype],
) -> dict[fx.Node, Any]:
    values = {}
    for leaf, sample in noise.items():
        is_drawn = sample.is_floating_point() and subgraph.known(leaf) is None
        values[leaf] = (distribution.spread(sample) if is_drawn else sample).to(
            convert(leaf.meta["val"].dtype), copy=True
        )
    return values


def _compare_on(
    subgraph: Subgraph,
    scene: Scene,
    noise: dict[fx.Node, Tensor],
    distribution: _Distribution,
    convert: Callable[[torch.dtype], torch.dtype],
) -> None:
    values = _drawn(subgraph, noise, distribution, convert)
    trained = [
        values[leaf].requires_grad_() for leaf in subgraph.trained if distribution.with_gradients
    ]
    with torch.enable_grad(), _converting(convert), nested.spelled_out():
        try:
            expected = _with_gradients(subgraph.run_nodes(scene, values), trained)
        except Exception as problem:
            raise _CannotRun(
                f"it cannot be confirmed on samples ({_summary(problem)})"
            ) from problem
        try:
            got = _with_gradients(subgraph.run_op(scene, values), trained)
        except Exception as problem:
            raise _Differs(f"the op fails on samples ({_summary(problem)})") from problem
    outputs = len(subgraph.site.outputs)
    # A gradient that cancels to zero is judged at the size of the other results.
    floor = 1e-6 * (1 + max(_norm(y) for y in expected))
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        what = "value" if index < outputs else "gradient"
        if ours.shape != theirs.shape:
            raise _Differs(f"the op gives the shape {[*ours.shape]}, the graph {[*theirs.shape]}")
        if what == "value" and not _same_where_not_finite(ours, theirs):
            raise _Differs("the op and the graph give NaN or infinity at different places")
        error = _norm(ours.double() - theirs.double()) / (_norm(theirs) + floor)
        if error > distribution.tolerance:
            raise _Differs(
                f"on samples, the op's {what} is {error:.2g} of its size off the graph's"
            )


def _converting(convert: Callable[[torch.dtype], torch.dtype]) -> Any:
    """Each op that asks for a dtype gets `convert` of it."""

    def converted(value: Any) -> Any:
        return convert(value) if isinstance(value, torch.dtype) else value

    def call(op: Any, args: Any, kwargs: Any) -> Any:
        name = short_name(torch_private.qualified_name(op) or "")
        if not library_calls.named(name).takes_float64:
            args = [converted(x) for x in args]
            result = op(*map(_narrowed, args), **kwargs)
            return result.double() if any(x is not _narrowed(x) for x in args) else result
        return op(*map(converted, args), **{key: converted(x) for key, x in kwargs.items()})

    return torch_private.observing_ops(call)


def _narrowed(value: Any) -> Any:
    if value is torch.float64:
        return torch.float32
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float64 else value


def _noise(subgraph: Subgraph, scene: Scene) -> dict[fx.Node, Tensor]:
    generator = torch.Generator().manual_seed(0)
    shapes = {leaf: scene.shape(leaf.meta["val"]) for leaf in subgraph.leaves}
    # Any integer may be an index, so they stay below the length of any axis worth indexing.
    lengths = [size for shape in shapes.values() for size in shape[-1:] if size > 1]
    lengths += [max(scene.shape(table)[0], 1) for table in subgraph.tables()]
    integers = torch.tensor([*range(min([*lengths, 8])), *subgraph.compared_integers()])

    def sample(leaf: fx.Node) -> Tensor:
        shape, dtype = shapes[leaf], leaf.meta["val"].dtype
        if (known := subgraph.known(leaf)) is not None:
            return torch.tensor(scene.number(known), dtype=dtype)
        if dtype == torch.bool:
            return torch.rand(shape, generator=generator) < 0.75
        if dtype in (torch.int8, torch.uint8) or library_calls.tile_axes(leaf.meta["val"]):
            bounds = torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1
            return torch.randint(*bounds, shape, generator=generator, dtype=dtype)
        if dtype.is_complex:
            return torch.randn(shape, generator=generator, dtype=torch.complex64)
        if dtype.is_floating_point:
            return torch.randn(shape, generator=generator)
        return integers[torch.randint(len(integers), shape, generator=generator)]

    return {leaf: sample(leaf) for leaf in subgraph.leaves}


def _with_gradients(outputs: list[Tensor], trained: list[Tensor]) -> list[Tensor]:
    found = gradients(outputs, trained, retain_graph=True)  # both sides may share some nodes
    return [*(y.detach() for y in outputs), *found]


def _same_where_not_finite(ours: Tensor, theirs: Tensor) -> bool:
    special = ~(ours.isfinite() & theirs.isfinite())
    return torch.allclose(ours[special].double(), theirs[special].double(), equal_nan=True)


def _norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x.double().nan_to_num(0, 0, 0)).item()


def _summary(problem: Exception) -> str:
    return f"{type(problem).__name__}: {str(problem).partition(chr(10))[0]}"
