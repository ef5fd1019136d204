"""Holding a site against the nodes that it would replace.

Both sides run on the same samples, in float64, so that a difference is one of meaning and not of
rounding. Only a cast to less than the site's own precision is carried out: that rounding is meant.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from mylib.compile_backend import guards, torch_private
from mylib.compile_backend.confirm.bits import Compared
from mylib.compile_backend.confirm.samples import (
    LARGE,
    NORMAL,
    SMALL,
    WHOLE,
    Conversion,
    Distribution,
    Samples,
    converting,
    least_size,
    relative_error,
)
from mylib.compile_backend.confirm.subgraph import Scene, Subgraph
from mylib.compile_backend.confirm.wiring import Inconclusive, find_wiring
from mylib.compile_backend.form import ties
from mylib.compile_backend.joint.backward import Wiring
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.report.decisions import source_line
from mylib.compile_backend.rewrite.rewriter import Rewriter
from mylib.compile_backend.select.selector import Choice
from mylib.numerics.float64 import NARROW
from mylib.numerics.gradients import gradients
from mylib.numerics.measures import same_where_not_finite
from mylib.registry.definition import nested
from mylib.registry.definition.kernel import dtype_name
from mylib.registry.definition.matcher import holds
from mylib.registry.errors import warn_once
from mylib.registry.schema.signature import as_tuple, tensors_in

_FOR_VALUES = NORMAL, SMALL, LARGE
# The first that gives finite gradients counts. A random mask may hide a whole row of a softmax.
_FOR_GRADIENTS = NORMAL, SMALL, replace(NORMAL, masks=True), replace(NORMAL, masks=False)
_CUT = "the gradient is cut inside it"


class Answer(NamedTuple):
    stands: bool
    remark: str
    """What the report should say."""
    wiring: Wiring | None = None


Answers: TypeAlias = dict[str, Answer]
"""For each site that was run."""


class _Differs(Exception):
    pass


class _Blameless(_Differs):
    """In the last bit, or in how autograd treats the nodes. No matcher is at fault."""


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
        stands, remark, wiring = self._answers[key]
        if subgraph.backward and wiring and subgraph.backward.is_cut(wiring):
            return Choice(None, _CUT)
        return replace(choice, remark=remark, wiring=wiring) if stands else Choice(None, remark)


def _confirm(subgraph: Subgraph) -> Answer:
    site, symbols = subgraph.site, subgraph.symbols()
    assert site.match is not None
    try:
        answer = _compare(subgraph, Scene({}), _FOR_VALUES)
    except _Differs as difference:
        if not (site.match.proved or site.match.is_guess or isinstance(difference, _Blameless)):
            file, line = source_line(min(site.work))
            warn_once(
                f"A matcher or pattern of {site.op.name} is wrong about {file}:{line}, so Inductor "
                f"runs that: {difference}."
            )
        return Answer(False, f"it is not confirmed: {difference}")
    except _CannotRun as obstacle:
        # A trace proves values. It knows nothing of gradients, or of other values of a number.
        return Answer(site.match.proved and not symbols and not subgraph.backward, str(obstacle))
    if not symbols:
        return answer
    # The match was made at the numbers' present values. It must hold at others too.
    others = {
        symbol: value * (2 + index) if symbol.is_integer else (value + 0.11) / (1.7 + index)
        for index, (symbol, value) in enumerate(symbols.items())
    }
    with contextlib.suppress(_Differs, _CannotRun):
        if _compare(subgraph, Scene(others), [NORMAL]).wiring == answer.wiring:
            return answer
    return Answer(False, "a number in it changes from call to call, and the op cannot follow that")


def _compare(subgraph: Subgraph, scene: Scene, distributions: Sequence[Distribution]) -> Answer:
    """Raises unless both sides agree."""
    own = _own_dtypes(subgraph.site)
    if subgraph.fits(scene):
        return Answer(True, "", _compare_at(subgraph, scene, distributions, own))
    for smaller in subgraph.smaller(scene):
        with contextlib.suppress(_Differs, _CannotRun):  # the resizing itself may be the cause
            wiring = _compare_at(subgraph, smaller, distributions, own)
            remark = "it is too large to confirm, and was confirmed at smaller sizes"
            return Answer(True, remark, wiring)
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
    subgraph: Subgraph, scene: Scene, distributions: Sequence[Distribution], own: set[torch.dtype]
) -> Wiring | None:
    with (
        torch_private.outside_tracing(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng([]),
        nested.spelled_out(),
    ):
        samples = Samples(subgraph, scene)
        try:
            samples.take_bytes_from_op()
        except Exception as problem:
            raise _CannotRun(f"it has no samples at these sizes ({_summary(problem)})") from problem
        has_ties = any(map(ties.jumps, subgraph.steps))
        first, *_ = [
            _agreed(samples, distribution, own)
            for distribution in ([*distributions, WHOLE] if has_ties else distributions)
        ]
        if has_ties:
            _compare_bits(samples)
        return _wiring(samples, *first) if subgraph.backward else None


def _agreed(
    samples: Samples, distribution: Distribution, own: set[torch.dtype]
) -> tuple[Conversion, float]:
    """Raises unless the values agree. Gives the dtypes and the tolerance for the gradients."""

    def widened(dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if any(holds(dtype, least) for least in own) else dtype

    with contextlib.suppress(_Differs, _CannotRun):
        _compare_values(samples, distribution, widened)
        return _all_widened, distribution.tolerance
    # A reference may ask for a dtype's limits, or hold a float32 constant. Then the sides must
    # agree in their own dtypes.
    ulp = max((torch.finfo(dtype).eps for dtype in own), default=0.0)
    _compare_values(samples, replace(distribution, tolerance=ulp), _unchanged)
    return _unchanged, ulp


def _all_widened(dtype: torch.dtype) -> torch.dtype:
    """Autograd rounds each part of a half-precision gradient, and the op only their sum."""
    return torch.float64 if dtype in NARROW else dtype


def _unchanged(dtype: torch.dtype) -> torch.dtype:
    return dtype


def _compare_bits(samples: Samples) -> None:
    """In the site's own dtypes, and on whole numbers, so that sums are exact."""
    values = samples.values(WHOLE, _unchanged)
    theirs = Compared(values.values())
    try:
        with theirs.watching:
            samples.subgraph.run_nodes(samples.scene, values)
        ours = Compared(values.values())  # an operand may be a view that the nodes have made
        with ours.watching:
            samples.subgraph.run_op(samples.scene, values)
    except Exception as problem:
        raise _Blameless(f"it fails on values that tie ({_summary(problem)})") from problem
    if not theirs.is_within(ours):
        raise _Blameless("the op does not compute what it compares or rounds as the graph does")


def _wiring(samples: Samples, convert: Conversion, tolerance: float) -> Wiring:
    tolerance *= 4  # autograd's formulas and the reference's round in other places
    for distribution in _FOR_GRADIENTS:
        values = samples.values(distribution, convert)
        try:
            with converting(convert):
                wiring = find_wiring(samples.subgraph, samples.scene, values, convert, tolerance)
        except Inconclusive:
            continue
        except Exception as problem:
            raise _CannotRun(
                f"its gradients cannot be confirmed ({_summary(problem)})"
            ) from problem
        if wiring is not None:
            return wiring
        alike = replace(distribution, tolerance=tolerance)
        _compare_values(samples, alike, convert, with_gradients=True)
        raise _Blameless(f"autograd gives other gradients than the op, as where {_CUT}")
    raise _CannotRun("samples do not show which operand each of its gradients belongs to")


def _compare_values(
    samples: Samples, distribution: Distribution, convert: Conversion, with_gradients: bool = False
) -> None:
    """`with_gradients` differentiates the forward nodes, which tells if the matcher is at fault."""
    subgraph, scene = samples.subgraph, samples.scene
    values = samples.values(distribution, convert)
    trained = []
    if with_gradients and subgraph.backward:
        leaves = filter(subgraph.backward.may_get_gradient, subgraph.leaves)
        trained = [values[leaf].requires_grad_() for leaf in leaves]
    with torch.enable_grad(), converting(convert):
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
    least = least_size(expected)
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        what = "value" if index < len(subgraph.site.outputs) else "gradient"
        if ours.shape != theirs.shape:
            raise _Differs(f"the op gives the shape {[*ours.shape]}, the graph {[*theirs.shape]}")
        if what == "value" and not same_where_not_finite(ours, theirs):
            raise _Differs("the op and the graph give NaN or infinity at different places")
        if (error := relative_error(ours, theirs, least)) > distribution.tolerance:
            raise _Differs(
                f"on samples, the op's {what} is {error:.2g} of its size off the graph's"
            )


def _with_gradients(outputs: list[Tensor], trained: list[Tensor]) -> list[Tensor]:
    found = gradients(outputs, trained, retain_graph=True)  # both sides may share some nodes
    return [*(y.detach() for y in outputs), *found]


def _summary(problem: Exception) -> str:
    return f"{type(problem).__name__}: {str(problem).partition(chr(10))[0]}"
