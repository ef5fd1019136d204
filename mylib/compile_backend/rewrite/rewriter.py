"""Replacing a site with a call of one kernel, or a direct call with its reference's steps."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.joint.backward import Backward
from mylib.compile_backend.match import operands, views
from mylib.compile_backend.match.patterns import normal_form
from mylib.compile_backend.match.sites import Site, early_users
from mylib.compile_backend.rewrite import layouts
from mylib.compile_backend.select.selector import Choice
from mylib.registry.definition.kernel import Kernel
from mylib.registry.dispatch import deferred
from mylib.registry.lists import gathered, spread
from mylib.registry.schema.signature import as_tuple, invoke

aten = torch.ops.aten

_MODULES = ("nn_module_stack", "fwd_nn_module_stack")
# Where a node came from, and how checkpointing and streams treat it.
_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "from_node",
    "seq_nr",
    "recompute",
    "ac_graph_id",
    "partitioner_tag",
    "custom",
)


REMARK = "mylib_remark"
"""On a call that was inserted in the joint graph: how its site was confirmed."""


class Rewriter:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.form = normal_form(graph)
        self._replacements: dict[fx.Node, fx.Node] = {}
        self._copies: dict[fx.Node, fx.Node] = {}
        self._any_layout: set[fx.Node] = set()
        self._has_other_layouts = False

    def why_unplaceable(self, site: Site) -> str | None:
        """An op with several outputs may need an input that is made after the first of them."""
        inputs = self._inputs(site)
        late = early_users(site.outputs, max(inputs), site.work)
        if not set(inputs).isdisjoint(late):
            return "one of its inputs is computed from one of its outputs"
        if any(node.is_impure() or torch_private.is_random(node) for node in late):
            return "a step with side effects would have to wait for it"
        return None

    def backward_of(self, site: Site) -> Backward | None:
        """The nodes of the backward pass that the call would replace too."""
        return None

    def replace(self, site: Site, choice: Choice) -> None:
        self._replace_outputs(site, functools.partial(self._call, site, choice))

    def _replace_outputs(self, site: Site, call_op: Callable[[Any], list[fx.Node]]) -> None:
        """`call_op` adds the op's nodes through the function that it is given."""
        last_input = max(self._inputs(site))
        late = early_users(site.outputs, last_input, site.work)
        position = max(min(site.outputs), last_input.next)
        call = functools.partial(insert, position, site.origin())
        results = call_op(call)
        for index, steps in site.views.items():
            for view, numbers in operands.evaluate(steps, self.current, call):
                results[index] = call(view, results[index], numbers)
        own = results
        results = [self._like(old, new, call) for old, new in zip(site.outputs, own, strict=True)]
        self._has_other_layouts |= site.op.sets_layout or results != own
        if site.op.sets_layout:
            self._copies |= {new: x for new, x in zip(results, own, strict=True) if new is not x}
        for node in late:
            position.prepend(node)
        for old, new in zip(site.outputs, results, strict=True):
            old.replace_all_uses_with(new, lambda user: user not in site.work)
            self._replacements[old] = new

    def _like(self, old: fx.Node, new: fx.Node, call: Any) -> fx.Node:
        """A part of a tensor that the caller gets has eager's gaps, with zeros in them."""
        if not has_visible_gaps(old):
            return _laid_out_as(old, new, call)
        whole, given, like = (
            old.all_input_nodes[0],
            torch_private.named_arguments(old),
            new.meta["val"],
        )
        assert given is not None
        recipe = operands.shape_recipe(self.form.term_of[whole], self.form)
        shape, dim = operands.evaluate(recipe, self.current, call), given["dim"]
        if "index" in given:
            scatter, place = aten.select_scatter.default, [dim, given["index"]]
        else:
            is_dynamic = torch_private.is_symbolic(length := like.shape[dim])
            end = call(aten.sym_size.int, new, dim) if is_dynamic else length
            scatter, place = aten.slice_scatter.default, [dim, 0, end]
        zeros = call(aten.full.default, shape, 0, dtype=like.dtype, device=like.device)
        return call(
            old.target, _laid_out_as(whole, call(scatter, zeros, new, *place), call), *place
        )

    def _call(self, site: Site, choice: Choice, call: Any) -> list[fx.Node]:
        """The op's outputs."""
        assert choice.kernel is not None
        recipes = site.recipes | site.numbers
        args = operands.evaluate(list(recipes.values()), self.current, call)
        for name, preparing in frozen_operands(site).items():
            place = [*recipes].index(name)
            args[place] = call(preparing.overload, args[place])
        count = site.op.spec.outputs
        is_deferred = site.numbers or choice.deferred
        if is_deferred:
            arguments = dict(zip(recipes, args, strict=True))
            packed = deferred.pack(site.op, choice.kernel.spec.name, arguments)
            result = call(deferred.overload, *packed)
        else:
            result = call(choice.kernel.overload, *args)
        first = min(site.work).meta  # reports name the module in which a site starts
        result.meta.update({key: first[key] for key in _MODULES if key in first})
        if site.op.sets_layout:
            self._any_layout.add(result)
        if count == 1 and not is_deferred:
            return [result]
        if site.direct and count > 1:  # the graph takes the results apart itself
            return [result]
        return [call(operator.getitem, result, index) for index in range(len(site.outputs))]

    def inline(self, site: Site) -> bool:
        """False if the reference holds a tensor constant, which has no node to copy."""
        op, (old,) = site.op, site.outputs
        recipes = spread(site.recipes)
        given = {key: x for key, x in recipes.items() if isinstance(x, fx.Node)}

        def reference(*values: Any) -> Any:
            arguments = gathered(recipes | dict(zip(given, values, strict=True)))
            return invoke(op.reference, op.spec, arguments)

        results = spell_out(old, reference, [*map(self.current, given.values())])
        if not results:
            return False
        call = functools.partial(insert, old, old)
        for part in [*old.users] if op.spec.outputs > 1 else [old]:
            new = results[0 if part is old else part.args[1]]
            self._replacements[part] = _laid_out_as(part, new, call)
            part.replace_all_uses_with(self._replacements[part])
        return True

    def close(self) -> None:
        if self._replacements:
            torch_private.drop_dead_nodes(self.graph)
        if self._any_layout:
            layouts.pass_on(self.graph, self._copies, self._any_layout, insert)
            torch_private.drop_dead_nodes(self.graph)
        if self._has_other_layouts:
            layouts.pin_visible_strides(self.graph, insert)
            torch_private.drop_dead_nodes(self.graph)

    def current(self, node: fx.Node) -> fx.Node:
        return self._replacements.get(node, node)

    def _inputs(self, site: Site) -> list[fx.Node]:
        return [self.current(node) for node in site.nodes_needed()]


def frozen_operands(site: Site) -> dict[str, Kernel]:
    """Those that freezing will compute once, with the kernel through which each should pass."""
    if not site.op.when_frozen or not torch_private.is_freezing():
        return {}
    device, found = torch_private.device_of(site.outputs[0]), {}
    for name, op in site.op.when_frozen.items():
        kernel = next((kernel for kernel in op.kernels if kernel.serves(device)), None)
        if kernel and all(map(torch_private.will_be_frozen, operands.nodes_in(site.recipes[name]))):
            found[name] = kernel
    return found


def has_visible_gaps(node: fx.Node) -> bool:
    is_part = views.is_simple_part(node) and not torch_private.is_dense(node.meta["val"])
    return is_part and views.shows_strides(node)


def spell_out(old: fx.Node, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Inserts the function's steps before `old`. Gives their results, or none for a constant."""
    with torch_private.fake_mode_of([old]):
        values = [x.meta["val"] for x in inputs]
        steps = torch_private.trace_to_aten(lambda *x: as_tuple(function(*x)), values).graph
    if steps.find_nodes(op="get_attr"):
        return ()
    copies = dict(zip(steps.find_nodes(op="placeholder"), inputs, strict=True))
    for step in steps.nodes:
        if step.op == "call_function":
            args, kwargs = fx.map_arg((step.args, step.kwargs), copies.__getitem__)
            copies[step] = insert(old, old, step.target, *args, **kwargs)
    return fx.map_arg(steps.output_node().args[0], copies.__getitem__)


def insert(
    position: fx.Node, origin: fx.Node, target: Any, /, *args: Any, **kwargs: Any
) -> fx.Node:
    with position.graph.inserting_before(position):
        node = position.graph.call_function(target, args, kwargs)
    node.meta.update({key: origin.meta[key] for key in _INHERITED if key in origin.meta})
    with torch_private.fake_mode_of([origin]):  # a constant has no input to take it from
        torch_private.propagate(node)
    return node


def _laid_out_as(old: fx.Node, new: fx.Node, call: Any) -> fx.Node:
    """Later views, and the user, count on the strides that eager gives."""
    want, have = old.meta["val"], new.meta["val"]
    if not isinstance(want, torch.Tensor):
        return new
    if (have.dtype, torch_private.hint(have.shape)) != (want.dtype, torch_private.hint(want.shape)):
        raise RuntimeError(f"{new.target} gives {have} in place of {want}")
    return layouts.in_layout(want, have, new, call)
