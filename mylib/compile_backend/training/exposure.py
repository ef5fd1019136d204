"""Which values of a training graph may change before the backward pass reads them.

Our backward saves other tensors than eager's does. Inductor removes copies before it settles what
is saved, so a saved tensor may turn out to be an input of the graph or one of its results. The
graph, the next graph or the caller may write to those.
"""

from __future__ import annotations

import functools
from itertools import chain
from typing import Any

import torch
from torch import fx

from mylib.compile_backend import dynamo_nodes, guards, torch_private
from mylib.compile_backend.form.normalize import VIEWS, NormalForm
from mylib.compile_backend.form.terms import Term
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.training.shadow import Shadow
from mylib.compile_backend.training.snapshots import snapshot
from mylib.registry.lists import parameter_of, spread

_NO_NEW_MEMORY = VIEWS | {"cast", "detached"}


class Exposure:
    def __init__(self, shadow: Shadow, form: NormalForm, checkpointed: bool) -> None:
        """Eager reads the inputs of a `checkpointed` region late as well."""
        self._shadow = shadow
        self._form = form
        self._checkpointed = checkpointed

    def shields(self, site: Site) -> dict[str | int, Any]:
        """For each operand or output that needs it, the op that keeps it from later writes."""
        found = {key: self._shield(term, site) for key, term in _saved(site).items()}
        return {key: shield for key, shield in found.items() if shield is not None}

    def copied_bytes(self, site: Site) -> int:
        copied = [term for term in _saved(site).values() if self._shield(term, site) is snapshot]
        compact = (term.args[0] if term.op == "expand" else term for term in copied)
        with torch_private.fake_mode_of(site.work):
            fakes = [operands.empty_like(term, self._form) for term in compact]
        return sum((torch_private.hint(x.numel()) or 0) * x.element_size() for x in fakes)

    def is_unguarded(self, site: Site) -> bool:
        """Whether eager's backward would read a later write, and not raise.

        Its gradient then mixes old values with new ones, which no copy reproduces.
        """
        if not self._uncounted:
            return False
        ours = (self._memory.get(_owner(term), set()) for term in _saved(site).values())
        theirs = dynamo_nodes.saved_by_autograd(*self._calls_and_inputs(site))
        return bool(self._uncounted & self._exposed & theirs.intersection(chain(*ours)))

    def _shield(self, term: Term, site: Site) -> Any:
        memory = self._memory.get(_owner(term), set())
        last_write = self._shadow.last_write(memory)
        is_written = last_write is not None and last_write > self._shadow.origin[max(site.work)]
        exposed = memory & self._exposed
        # Where eager saves the same memory, it forbids a caller's write for us.
        if exposed and (is_written or exposed - self._saved_by_eager(site)):
            return snapshot
        # Autograd would refuse the write. Once that is traced, Inductor removes the clone.
        return torch.ops.aten.clone.default if is_written else None

    def _saved_by_eager(self, site: Site) -> set[int]:
        if len(site.outputs) > 1:
            return set()  # if one gets no gradient, eager skips a part of the backward pass
        calls, inputs = self._calls_and_inputs(site)
        if not self._shadow.dead_ends.isdisjoint(calls | inputs):
            return set()  # what eager saves for such a gradient, it never reads
        return dynamo_nodes.saved_by_autograd(calls, inputs)

    def _calls_and_inputs(self, site: Site) -> tuple[set[fx.Node], set[fx.Node]]:
        calls = {self._shadow.origin[node] for node in site.inside}
        return calls, {source for call in calls for source in call.all_input_nodes} - calls

    @functools.cached_property
    def _uncounted(self) -> set[int]:
        """The storages to which a write may go unnoticed by autograd."""
        aliases = filter(dynamo_nodes.hides_writes, self._shadow.source.nodes)
        return {storage for node in aliases for storage in self._shadow.storages(node)}

    @functools.cached_property
    def _memory(self) -> dict[object, set[int]]:
        """The storages that Inductor may make one."""
        memory: dict[object, set[int]] = {}
        for node, holder in self._shadow.holder.items():
            if term := self._form.term_of.get(node):
                memory.setdefault(_owner(term), set()).update(self._shadow.storages(holder))
        return memory

    @functools.cached_property
    def _exposed(self) -> set[int]:
        if self._checkpointed:
            return set()
        shadow, graph = self._shadow, self._shadow.source
        outside = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")]
        exposed = {storage for node in outside for storage in shadow.storages(node)}
        for node in shadow.results:
            if term := self._form.term_of.get(node):
                exposed |= self._memory.get(_owner(term), set())
        return exposed.union(*map(shadow.storages, graph.output_node().all_input_nodes))


def _saved(site: Site) -> dict[str | int, Term]:
    """The operands by entry and the outputs by position that the op's backward may read."""
    assert site.match is not None and site.op.gradient is not None
    kept = site.op.gradient.convention.keeps
    given = spread(site.match.arguments)
    values: dict[Any, Any] = {key: x for key, x in given.items() if parameter_of(key) in kept}
    values |= {index: y for index, y in enumerate(site.match.outputs) if index in kept}
    if (saving := site.op.saving) is not None and not saving.kernels:
        with torch_private.fake_mode_of(site.work), guards.no_guards():
            fakes = {name: operands.fake_value(x) for name, x in site.recipes.items()}
            arguments = saving.convention.arguments(fakes, [True] * len(fakes))
            handed_on = dynamo_nodes.storages(saving.convention.saved(arguments))
        values |= {
            k: given[k] for k, x in spread(fakes).items() if dynamo_nodes.storages(x) & handed_on
        }
    return {key: x for key, x in values.items() if isinstance(x, Term)}


def _owner(term: Term) -> object:
    """Equal for a value and its views and copies. Inductor also drops a cast there and back."""
    dtype = term.dtype
    while term.source is not None or (term.op in _NO_NEW_MEMORY and term.operands):
        term = term.source or term.operands[0]
    return term, dtype
