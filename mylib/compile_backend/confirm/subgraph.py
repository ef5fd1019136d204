"""A site cut out of its graph, so that both its nodes and its replacement can run on samples."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import guards, memory, torch_private
from mylib.compile_backend.confirm import shrink
from mylib.compile_backend.confirm.shrink import Resizing
from mylib.compile_backend.form.normalize import PYTHON_FLOAT, VIEWS, is_given, op_name, short_name
from mylib.compile_backend.joint.backward import Routing
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.rewrite.rewriter import Rewriter
from mylib.registry.definition import library_calls
from mylib.registry.schema.signature import as_tuple, invoke

_RESHAPES = ("view", "_unsafe_view", "reshape")
_FROM_ONE_VALUE = ("cast", "not", "slice")
_COPIES = 6  # of each value: both sides, both passes, and the comparison


# For ops that have no gradient, or count on their input's strides.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "convert_element_type": lambda a, dtype: a.to(dtype),
    "copy": lambda self, src, non_blocking: src.to(self.dtype).expand(self.shape),
    "new_empty_strided": lambda self, size, **_: self.new_empty(size),
    "flip": lambda **given: torch.flip(*given.values()),
    "view": lambda self, size=None, dtype=None: self.view(dtype) if dtype else self.reshape(size),
    "_unsafe_view": lambda self, size: self.reshape(size),
}


@dataclass(frozen=True)
class Scene:
    """The sizes and numbers at which a site is run."""

    symbols: dict[Any, Any]
    """The values of those that are not at their present one."""
    resize: Resizing = Resizing()  # noqa: RUF009

    def number(self, value: Any) -> Any:
        return guards.value_at(value, self.symbols)

    def shape(self, value: Tensor) -> tuple[int, ...]:
        free = value.ndim - library_calls.tile_axes(value)
        return *(self.resize(self.number(size)) for size in value.shape[:free]), *value.shape[free:]


class Subgraph:
    def __init__(self, site: Site, rewriter: Rewriter) -> None:
        self.site, self.backward = site, rewriter.backward_of(site)
        self._form, self._current = rewriter.form, rewriter.current
        steps = {node for node in site.inside if not is_given(node)}
        leaves = self._leaves_of(steps)
        if len(set(map(self._origin, leaves))) < len(leaves):  # a part of the claim, so run too
            while repeats := set(filter(self._repeats_a_value, leaves)):
                steps |= repeats
                leaves = self._leaves_of(steps)
        self.steps, self.leaves = sorted(steps), leaves

    def _leaves_of(self, steps: set[fx.Node]) -> list[fx.Node]:
        """In the order of their first use, which equal layers share."""
        read = [source for step in sorted(steps) for source in step.all_input_nodes]
        read += map(self._current, self.site.nodes_needed())
        read += self.backward.forward_values() if self.backward else ()
        return [node for node in dict.fromkeys(read) if node not in steps and not _is_number(node)]

    def _origin(self, leaf: fx.Node) -> object:
        """Equal for leaves of which the rewrite may take one for a view of the other."""
        term = self._form.term_of.get(leaf)
        while term is not None and len(sources := operands.derived_from(term)) == 1:
            term = sources[0]
        return term or leaf

    def _repeats_a_value(self, node: fx.Node) -> bool:
        if (term := self._form.term_of.get(node)) is None:
            return False
        return op_name(node) in VIEWS or term.node is not node or term.op in _FROM_ONE_VALUE

    def key(self) -> str:
        """Equal for equal layers."""
        places = {node: index for index, node in enumerate([*self.leaves, *self.steps])}

        def place(node: fx.Node) -> Any:
            node = self._current(node)
            return f"<{places[node]}>" if node in places else node.meta["val"]

        site = self.site
        recipes = [*site.recipes.values(), *site.numbers.values(), *site.views.values()]
        parts = [
            site.op.name,
            [(x.meta["val"].shape, x.meta["val"].dtype, self.known(x)) for x in self.leaves],
            [(step.target, fx.map_arg((step.args, step.kwargs), place)) for step in self.steps],
            operands.evaluate(recipes, place, lambda *args, **kwargs: (args, kwargs)),
            list(map(place, site.outputs)),
            self.backward and self.backward.structure(place),
        ]
        return repr(parts)

    def known(self, leaf: fx.Node) -> Any:
        """The value of a leaf that must not be drawn at random, or None."""
        if op_name(leaf) == "constant":
            value = torch_private.constant_value(leaf)
            return value if isinstance(value, list | int | float) else None
        return leaf.meta.get(PYTHON_FLOAT)

    def symbols(self) -> dict[Any, Any]:
        """Those on which the site's varying numbers rest, with their present values."""
        varying = self._form.varying.intersection(self.steps)
        sources = {source for step in varying for source in step.all_input_nodes}
        numbers = [source.meta.get(PYTHON_FLOAT, source.meta["val"]) for source in sorted(sources)]
        return {s: x for number in numbers for s, x in guards.symbols_in(number).items()}

    def compared_integers(self) -> list[int]:
        """Such as an ignored label, which random samples would never hit."""
        comparisons = (step for step in self.steps if op_name(step) in ("eq", "ne"))
        return sorted({step.args[1] for step in comparisons if isinstance(step.args[1], int)})

    def tables(self) -> list[Tensor]:
        """The tensors whose first axis an operand of the site may count along."""
        lookups = [step for step in self.steps if op_name(step) == "index"]
        grouped = [step for step in self.steps if library_calls.named(op_name(step)).is_grouped]
        nodes: Any = [*(step.args[0] for step in lookups), *(step.args[1] for step in grouped)]
        return [node.meta["val"] for node in nodes]

    # Sizes

    def fits(self, scene: Scene) -> bool:
        """Whether both sides can run in float64, with gradients, within the bound on memory."""
        made = [step for step in self.steps if op_name(step) not in VIEWS]
        values = _values([*self.leaves, *made])
        total = sum(math.prod(scene.shape(x)) for x in values)
        workspace = 0
        for step in made:
            shapes = [scene.shape(x) for x in _values(_arguments(step))]
            for result in _values([step])[:1]:
                own = library_calls.named(op_name(step)).workspace(shapes, scene.shape(result))
                workspace = max(workspace, own)
        return 8 * (_COPIES * total + 2 * workspace) <= memory.MOST_BYTES

    def smaller(self, scene: Scene) -> Iterator[Scene]:
        sizes = {size for x in _values([*self.leaves, *self.steps]) for size in scene.shape(x)}
        reshapes = [
            (scene.shape(step.all_input_nodes[0].meta["val"]), scene.shape(step.meta["val"]))
            for step in self.steps
            if op_name(step) in _RESHAPES
        ]

        def fits(resizing: Resizing) -> bool:
            return self.fits(Scene(scene.symbols, resizing))

        yield from (
            Scene(scene.symbols, found) for found in shrink.resizings(sizes, reshapes, fits)
        )
        reshapes += self._operand_reshapes(scene)
        sizes.update(size for _, after in reshapes for size in after)
        yield from (
            Scene(scene.symbols, found) for found in shrink.divisions(sizes, reshapes, fits)
        )

    def _operand_reshapes(self, scene: Scene) -> list[tuple[shrink.Shape, shrink.Shape]]:
        """Those of the rewrite, which may tell the rows of a weight that is stored as a line."""
        reshapes = []

        def call(target: Any, *args: Any, **kwargs: Any) -> Any:
            result = target(*args, **kwargs)
            if target is torch.ops.aten.reshape.default:
                reshapes.append((scene.shape(args[0]), scene.shape(result)))
            return result

        with torch_private.fake_mode_of(self.site.work), guards.no_guards():
            operands.evaluate(list(self.site.recipes.values()), lambda x: x.meta["val"], call)
        return reshapes

    # Running

    def run_nodes(self, scene: Scene, values: dict[fx.Node, Any]) -> list[Tensor]:
        """Adds each step's result to the leaves' `values`, and gives the outputs."""
        read = functools.partial(_read, scene, values)
        for step in self.steps:
            if (number := self._form.constant(step)) is not None:  # as the graph rounded it
                values[step] = torch.scalar_tensor(number, dtype=step.meta["val"].dtype)
            else:
                args, kwargs = fx.map_arg((step.args, step.kwargs), read)
                values[step] = _call(scene, step.target, *args, **kwargs)
        return [values[node] for node in self.site.outputs]

    def run_backward(
        self, scene: Scene, values: dict[fx.Node, Any], incoming: list[Tensor], routing: Routing
    ) -> list[Tensor]:
        """Autograd's nodes, on the forward pass's `values`. Gives the outgoing gradients."""
        backward = self.backward
        assert backward is not None
        given = dict(zip(backward.incoming, incoming, strict=True))
        included = dict(zip(backward.open_sums, routing.included, strict=True))
        found = {terms[0]: x for terms, x in given.items() if len(terms) == 1}

        def read(node: fx.Node) -> Any:
            copy = backward.joint.copy_of.get(node, node)
            return found[node] if node in found else _read(scene, values, copy)

        for step in (*backward.helpers, *backward.steps):
            if step not in backward.sums:
                args, kwargs = fx.map_arg((step.args, step.kwargs), read)
                found[step] = _call(scene, step.target, *args, **kwargs)
                continue
            own, others = backward.sums[step]
            terms = [found[node] for node in own]
            if others and step in backward.replaced:
                terms.append(given[others])
            elif (index := included.get(step)) is not None:
                terms.append(incoming[index])
            found[step] = functools.reduce(torch.add, terms)
        return [found[node] for node in backward.outgoing]

    def operands(self, scene: Scene, values: dict[fx.Node, Any]) -> list[Any]:
        """A value for each of the site's reads."""
        return [_read(scene, values, self._current(node)) for node in self.site.reads()]

    def arguments(self, scene: Scene, reads: list[Any]) -> dict[str, Any]:
        """As the rewrite would compute them, but for numbers that vary."""
        rest, call = iter(reads), functools.partial(_call, scene)
        return {
            name: operands.evaluate(recipe, lambda _: next(rest), call)
            for name, recipe in self.site.recipes.items()
        }

    def run_op(
        self, scene: Scene, values: dict[fx.Node, Any], reads: list[Any] | None = None
    ) -> list[Tensor]:
        """The op's reference on the operands that the rewrite would compute."""
        site, call = self.site, functools.partial(_call, scene)

        def follow(recipe: Any) -> Any:
            return operands.evaluate(recipe, lambda x: _read(scene, values, self._current(x)), call)

        arguments = self.arguments(scene, reads or self.operands(scene, values))
        arguments |= {name: follow(recipe).item() for name, recipe in site.numbers.items()}
        arguments = {name: scene.resize.constant(x) for name, x in arguments.items()}
        outputs = list(as_tuple(invoke(site.op.reference, site.op.spec, arguments)))
        for index, steps in site.views.items():
            for view, numbers in follow(steps):
                is_shape = view is torch.ops.aten.reshape.default
                outputs[index] = view(
                    outputs[index], [*map(scene.resize, numbers)] if is_shape else numbers
                )
        return outputs[: len(site.outputs)]


def _read(scene: Scene, values: dict[fx.Node, Any], node: fx.Node) -> Any:
    return scene.number(node.meta["val"]) if _is_number(node) else values[node]


def _call(scene: Scene, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On the CPU, at the scene's sizes."""
    name = torch_private.qualified_name(target)
    if name is None or name == "aten::sym_size":
        return target(*args, **kwargs)
    library = library_calls.named(short_name(name))
    given = torch_private.arguments_by_name(target, args, kwargs)
    sizes = torch_private.integer_parameters(target) if scene.resize.swaps else ()
    exceptions = library.resized(given, scene.resize)
    for key, x in given.items():
        if key not in sizes:
            given[key] = scene.resize.constant(x)
        elif x:
            given[key] = list(map(scene.resize, x)) if isinstance(x, list) else scene.resize(x)
    given |= exceptions
    given |= {key: torch.device("cpu") for key, x in given.items() if isinstance(x, torch.device)}
    if not library.sizes_fit(given):
        raise ValueError(f"the sizes of {name}'s tensors do not fit")
    if stand_in := library.stand_in or _STAND_INS.get(library.name):
        return stand_in(**given)
    return target(*[*given.values()][: len(args)], **{key: given[key] for key in kwargs})


def _is_number(node: fx.Node) -> bool:
    value = node.meta["val"]
    return torch_private.is_symbolic(value) or isinstance(value, int | float)


def _arguments(node: fx.Node) -> list[fx.Node]:
    """Unlike `all_input_nodes`, with repeats."""
    return [arg for arg in node.args if isinstance(arg, fx.Node)]


def _values(nodes: list[fx.Node]) -> list[Tensor]:
    return torch_private.tensors_within([node.meta["val"] for node in nodes])
