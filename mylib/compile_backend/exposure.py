"""Which values of a training graph may change before the backward pass reads them.

Our backward saves other tensors than eager's does. Inductor removes copies before it settles what
is saved, so a saved tensor may turn out to be an input of the graph or one of its results. The
graph, the next graph or the caller may write to those.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

from torch import fx

from mylib.compile_backend import dynamo_nodes
from mylib.compile_backend.normalize import VIEWS, NormalForm
from mylib.compile_backend.shadow import Shadow
from mylib.compile_backend.sites import Site
from mylib.compile_backend.terms import Term

_NO_NEW_MEMORY = VIEWS | {"cast", "detached"}


class Exposure:
    def __init__(self, shadow: Shadow, form: NormalForm, steady: Collection[int]) -> None:
        self._shadow = shadow
        self._form = form
        self._steady = steady

    def may_change(self, term: Term, site: Site) -> bool:
        """Where eager saves the same memory, it forbids the write for us."""
        exposed = self._memory.get(_owner(term), set()) & self._exposed
        return bool(exposed and exposed - self._saved_by_eager(site))

    def is_written_after(self, term: Term, site: Site) -> bool:
        """Within the graph."""
        memory = self._memory.get(_owner(term), set())
        last = self._shadow.last_write(memory)
        return last is not None and last > self._shadow.origin[max(site.work)]

    def _saved_by_eager(self, site: Site) -> set[int]:
        calls = {self._shadow.origin[node] for node in site.inside}
        operands = {source for call in calls for source in call.all_input_nodes} - calls
        return dynamo_nodes.saved_by_autograd(calls, operands)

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
        shadow, graph = self._shadow, self._shadow.source
        inputs = [
            node
            for index, node in enumerate(graph.find_nodes(op="placeholder"))
            if index not in self._steady or shadow.last_write(shadow.storages(node))
        ]
        outside: list[fx.Node] = [*inputs, *graph.find_nodes(op="get_attr")]
        exposed = {storage for node in outside for storage in shadow.storages(node)}
        for node in shadow.results:
            if term := self._form.term_of.get(node):
                exposed |= self._memory.get(_owner(term), set())
        return exposed.union(*map(shadow.storages, graph.output_node().all_input_nodes))


def _owner(term: Term) -> object:
    """Equal for a value and its views and copies. Inductor also drops a cast there and back."""
    dtype = term.dtype
    while term.source is not None or (term.op in _NO_NEW_MEMORY and term.operands):
        term = term.source or term.operands[0]
    return term, dtype
