"""Replacing a site's nodes in both passes of a joint graph.

The new nodes call the op and its backward by name. The passes after the partitioner give them
their kernels.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.joint.backward import Backward, Wiring
from mylib.compile_backend.joint.graph import JointGraph
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.rewrite import layouts
from mylib.compile_backend.rewrite.rewriter import REMARK, Rewriter, has_visible_gaps, insert
from mylib.compile_backend.select.selector import Choice
from mylib.compile_backend.training import both_passes
from mylib.compile_backend.training.saved_tensors import SavedTensors

aten = torch.ops.aten


class JointRewriter(Rewriter):
    """Sites are found in the copy of the forward pass, and replaced in the joint graph."""

    def __init__(self, joint: JointGraph) -> None:
        super().__init__(joint.forward)
        self.saved_tensors = SavedTensors(joint.forward, self.form)
        self._joint = joint
        self._backward: Backward | None = None
        self._obsolete: set[fx.Node] = set()
        self._new: set[fx.Node] = set()
        self._eagers: dict[fx.Node, Tensor] = {}
        """For each new gradient, the value that it took the place of."""
        self._symbols = {
            torch_private.expression(node.meta["val"]): node
            for node in joint.graph.find_nodes(op="placeholder")
            if isinstance(node.meta.get("val"), torch.SymInt)
        }

    def backward_of(self, site: Site) -> Backward:
        """Each rewrite changes the sums that other sites share, so only the last one is kept."""
        if self._backward is None or self._backward.site is not site:
            self._backward = Backward(site, self._joint)
        return self._backward

    def why_unplaceable(self, site: Site) -> str | None:
        if site.direct:
            return None
        site = self._in_joint(site)
        if any(map(has_visible_gaps, site.outputs)):
            return "its result is a part of a tensor, and its strides can be seen"
        return super().why_unplaceable(site)

    def replace(self, site: Site, choice: Choice) -> None:
        assert choice.kernel is not None and choice.wiring is not None
        joint, backward = self._joint, self.backward_of(site)
        copied = self.saved_tensors.to_copy(backward)
        steps = both_passes.trace(backward, choice.wiring, choice.kernel.spec.name, copied)
        inputs = [x for group in both_passes.inputs_of(backward) for x in group]
        inputs = [self.current(joint.original.get(x, x)) for x in inputs]
        copies = dict(zip(steps.find_nodes(op="placeholder"), inputs, strict=True))
        results: Any = steps.output_node().args[0]
        outputs, gradients = results[: len(site.outputs)], results[len(site.outputs) :]
        late = self._of_backward(steps, copies)

        def call_forward(call: Any) -> list[fx.Node]:
            self._copy([x for x in steps.nodes if x not in late], copies, call, choice.remark)
            return [copies[x] for x in outputs]

        def call_backward(call: Any) -> list[fx.Node]:
            self._copy(late, copies, call)
            return [copies[x] for x in gradients]

        old = self._in_joint(site)
        self._replace_outputs(old, call_forward)
        self._replace_gradients(backward, choice.wiring, old.origin(), call_backward)
        joint.copy_of |= {self.current(x): joint.copy_of[x] for x in old.outputs}
        self._obsolete |= old.work

    def _in_joint(self, site: Site) -> Site:
        original = self._joint.original.__getitem__

        def moved(recipes: dict[Any, Any]) -> dict[Any, Any]:
            return {key: operands.evaluate(x, original, _step) for key, x in recipes.items()}

        return replace(
            site,
            outputs=tuple(map(original, site.outputs)),
            work=frozenset(map(original, site.work)),
            recipes=moved(site.recipes),
            views={},  # the trace has them
            numbers=moved(site.numbers),
        )

    def _of_backward(self, steps: fx.Graph, inputs: dict[fx.Node, fx.Node]) -> list[fx.Node]:
        found = {step for step, node in inputs.items() if node in self._joint.gradients}
        for step in steps.nodes:
            if not (self._follows_from_symbols(step) or found.isdisjoint(step.all_input_nodes)):
                found.add(step)
        return sorted(found)

    def _copy(
        self, steps: list[fx.Node], copies: dict[fx.Node, Any], call: Any, remark: str = ""
    ) -> None:
        for step in steps:
            if step.op in ("placeholder", "output"):
                continue
            if step.op == "get_attr":
                copies[step] = torch_private.copy_constant(step, self._joint.graph)
            elif self._follows_from_symbols(step):
                copies[step] = self._size(step, call)
            elif step.target in (aten.alias.default, aten.detach.default):
                copies[step] = copies[step.all_input_nodes[0]]
            else:
                args, kwargs = fx.map_arg((step.args, step.kwargs), copies.__getitem__)
                copies[step] = call(step.target, *args, **kwargs)
                copies[step].meta[REMARK] = remark
                self._new.add(copies[step])

    def _replace_gradients(
        self,
        backward: Backward,
        wiring: Wiring,
        origin: fx.Node,
        call_backward: Callable[[Any], list[fx.Node]],
    ) -> None:
        """The op runs at the first step, or once its last incoming gradient is there."""
        given = (backward.incoming[index] for index in wiring.routing.outputs if index is not None)
        last = max(map(max, given))
        waiting, position = backward.nodes_before(last), max(backward.steps[0], last.next)
        gradients = call_backward(functools.partial(self._insert_late, position, origin))
        for node in waiting:
            position.prepend(node)

        ours = dict(zip(backward.outgoing, gradients, strict=True))
        included = dict(zip(backward.open_sums, wiring.routing.included, strict=True))
        old, within = {*backward.partial_sums}, {*backward.steps, *backward.partial_sums}
        rest: dict[fx.Node, fx.Node | None] = {}  # each step, without the site's share
        renamed: dict[fx.Node, fx.Node] = {}
        for step in backward.steps:
            add = functools.partial(self._sum, step.next, origin)
            if step in backward.replaced:
                rest[step] = None
            elif step in backward.sums:
                own, others = backward.sums[step]
                index = included.get(step)
                kept = Counter(others) - Counter(() if index is None else backward.incoming[index])
                terms = [*(renamed.get(x, x) for x in kept.elements()), *map(rest.get, own)]
                rest[step] = add([*filter(None, terms)])
            else:
                rest[step] = self._for_others_alone(step, rest)
            if step in ours:
                readers = set(step.users) - within
                renamed[step] = new = add([*filter(None, [rest[step]]), ours[step]])
                step.replace_all_uses_with(new, readers.__contains__)
                self._eagers.setdefault(new, self._eagers.get(step, step.meta["val"]))
            if rest[step] is not step:
                old.add(step)
        self._joint.gradients -= old
        self._obsolete |= old

    def _for_others_alone(
        self, shared: fx.Node, rest: dict[fx.Node, fx.Node | None]
    ) -> fx.Node | None:
        """The derivative of a view that others read too, if any of them gives it a gradient."""
        (source,) = self._joint.sources(shared)
        if (new := rest[source]) is None:
            return None
        self._eagers.setdefault(new, source.meta["val"])
        shared.replace_input_with(source, new)
        return shared

    def _insert_late(
        self, position: fx.Node, origin: fx.Node, *call: Any, **kwargs: Any
    ) -> fx.Node:
        node = insert(position, origin, *call, **kwargs)
        torch_private.mark_as_backward(node)
        if not torch_private.is_symbolic(node.meta["val"]):
            self._joint.gradients.add(node)
        return node

    def _sum(self, position: fx.Node, origin: fx.Node, terms: list[fx.Node]) -> Any:
        def add(left: fx.Node, right: fx.Node) -> fx.Node:
            total = self._insert_late(position, origin, aten.add.Tensor, left, right)
            torch_private.mark_as_accumulation(total)
            return total

        return functools.reduce(add, terms) if terms else None

    def _follows_from_symbols(self, node: fx.Node) -> bool:
        size = node.meta.get("val")
        if node.op != "call_function" or not isinstance(size, torch.SymInt):
            return False
        return (
            getattr(torch_private.expression(size), "free_symbols", set()) <= self._symbols.keys()
        )

    def _size(self, node: fx.Node, call: Any) -> Any:
        size = torch_private.expression(node.meta["val"])
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        return torch_private.size_node(size, self._symbols, call)

    def close(self) -> None:
        if not self._obsolete:
            return
        # A size that is read off an old node would keep that node's work alive.
        for size in {user for node in self._obsolete for user in node.users}:
            if self._follows_from_symbols(size):
                size.replace_all_uses_with(self._size(size, functools.partial(insert, size, size)))
        torch_private.drop_dead_nodes(self._joint.graph)
        layouts.propagate(self._joint.graph, self._eagers, self._new, insert)
        torch_private.drop_dead_nodes(self._joint.graph)


def _step(target: Any, *args: Any, **kwargs: Any) -> operands.Step:
    return operands.Step(target, args, kwargs)
