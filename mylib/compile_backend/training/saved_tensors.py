"""Which values of a training graph may change before an op's backward reads them.

The op saves other tensors than eager does. Inductor removes copies before it settles what is saved,
so a saved tensor may turn out to be an input of the graph or one of its results. The next graph or
the caller may write to those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import fx

from mylib.compile_backend import dynamo_nodes, guards, torch_private
from mylib.compile_backend.form.normalize import VIEWS, NormalForm
from mylib.compile_backend.form.terms import Term
from mylib.compile_backend.joint.backward import Backward
from mylib.compile_backend.match import operands
from mylib.compile_backend.match.sites import Site
from mylib.registry.lists import parameter_of, spread


class SavedTensors:
    def __init__(self, forward: fx.Graph, form: NormalForm) -> None:
        self._form = form
        self._memory: defaultdict[object, set[int]] = defaultdict(set)
        """The storages that Inductor may make one."""
        for node, term in form.term_of.items():
            self._memory[_owner(term)] |= _storages([node])
        inputs = [*forward.find_nodes(op="placeholder"), *forward.find_nodes(op="get_attr")]
        # Inductor may compute an input's new value in that input's memory.
        ends = [forward.output_node(), *filter(torch_private.mutates, forward.nodes)]
        results = (form.term_of.get(x) for end in ends for x in end.all_input_nodes)
        self._exposed = _storages(inputs).union(*map(self._memory_of, filter(None, results)))
        self._unversioned = _storages(filter(_hides_writes, forward.nodes))
        """The storages to which a write may go unnoticed by autograd."""

    def to_copy(self, backward: Backward) -> dict[str | int, Term]:
        """The operands by entry, and the outputs by position, that need a snapshot."""
        site = backward.site
        if any(torch_private.checkpoint_of(node)[1] for node in site.work):
            return {}  # eager reads the inputs of a checkpoint late as well
        # Where eager saves the same memory, it forbids a write for us. But if one of several
        # outputs gets no gradient, it skips a part of its backward pass.
        guarded = _saved_by_eager(backward) if len(site.outputs) == 1 else set()
        unguarded = self._exposed - guarded
        return {key: x for key, x in _saved_by_op(site).items() if self._memory_of(x) & unguarded}

    def copied_bytes(self, backward: Backward) -> int:
        compact = (x.args[0] if x.op == "expand" else x for x in self.to_copy(backward).values())
        with torch_private.fake_mode_of(backward.site.work):
            fakes = [operands.empty_like(term, self._form) for term in compact]
        return sum((torch_private.hint(x.numel()) or 0) * x.element_size() for x in fakes)

    def eager_reads_unversioned_alias(self, backward: Backward) -> bool:
        """True if eager saves a tensor that the graph also exposes, as through `.data`.

        After a write, its gradient mixes old values with new ones, which no copy reproduces.
        """
        if not (at_risk := self._unversioned & self._exposed & _saved_by_eager(backward)):
            return False
        return any(self._memory_of(x) & at_risk for x in _saved_by_op(backward.site).values())

    def _memory_of(self, term: Term) -> set[int]:
        return self._memory[_owner(term)]


def _saved_by_eager(backward: Backward) -> set[int]:
    readers = [*backward.steps, *filter(torch_private.is_of_backward, backward.helpers)]
    copy_of = backward.joint.copy_of
    return _storages(copy_of.get(x, x) for node in readers for x in node.all_input_nodes)


def _saved_by_op(site: Site) -> dict[str | int, Term]:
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


def _storages(nodes: Iterable[fx.Node]) -> set[int]:
    return dynamo_nodes.storages([node.meta.get("val") for node in nodes])


def _hides_writes(node: fx.Node) -> bool:
    return any(map(dynamo_nodes.hides_writes, torch_private.source_calls(node)))


def _owner(term: Term) -> object:
    """Equal for a value and its views and copies. Inductor also drops a cast there and back."""
    dtype = term.dtype
    while term.source is not None or ((term.op in VIEWS or term.op == "cast") and term.operands):
        term = term.source or term.operands[0]
    return term, dtype
