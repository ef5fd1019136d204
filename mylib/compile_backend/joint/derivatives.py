"""Which of autograd's nodes differentiate a site's calls, and whether any call lacks them."""

from __future__ import annotations

from collections.abc import Collection

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.form.normalize import op_name, reads_values
from mylib.compile_backend.form.shapes import shape_of
from mylib.compile_backend.joint.graph import JointGraph, holds_floats, reachable
from mylib.compile_backend.joint.sums import is_sum
from mylib.compile_backend.match.sites import Site, is_view

_NEED_NO_DERIVATIVE = ("add", "sub", "convert_element_type", "copy")
_TAKE_DYNAMIC_FLOATS = ("add", "sub", "mul", "div", "convert_element_type")


def of_site(site: Site, joint: JointGraph) -> tuple[set[fx.Node], set[fx.Node]]:
    """Those of the calls that only the site needs, and those of the views that it shares."""
    alone = set(site.work)
    for node in sorted(site.inside - site.work, reverse=True):
        if all(user in alone for user in node.users if reads_values(user)):
            alone.add(node)
    own: set[fx.Node] = set()
    shared: set[fx.Node] = set()
    for call in {joint.call_of[node] for node in site.inside if node in joint.call_of}:
        if not site.work.isdisjoint(call.forward) or alone.issuperset(call.forward):
            own.update(call.backward)
        elif site.inside.issuperset(call.forward):
            shared.update(node for node in call.backward if len(joint.sources(node)) == 1)
    own &= joint.gradients  # an earlier site may have taken some
    return own | _without_a_call(site, joint, own), shared & joint.gradients


def _without_a_call(site: Site, joint: JointGraph, own: set[fx.Node]) -> set[fx.Node]:
    """The derivatives of replayed views, and of arithmetic with a dynamic float, name no call."""
    has_floats = any(map(_has_dynamic_float, site.work))
    replayed = filter(torch_private.is_replayed_view, site.inside)
    undone = {(permutes, after, before) for permutes, before, after in map(_change, replayed)}

    def belongs(node: fx.Node) -> bool:
        if is_sum(node, joint):
            return node < max(own)
        if _has_dynamic_float(node):
            return has_floats
        if not undone:
            return False
        is_inner = node in joint.orphans and node < max(own)
        return is_inner or (is_view(node) and _change(node) in undone)

    found = {node for node in reachable(own, joint.readers, belongs) if not is_sum(node, joint)}
    if any(map(_has_dynamic_float, site.outputs)):
        found |= reachable(own, joint.sources, _has_dynamic_float)
    return found


def is_cut(site: Site, joint: JointGraph, places: Collection[int]) -> bool:
    """Whether `detach` or `no_grad` stops a gradient that the op would pass to these reads.

    Samples show most cuts, but not one of a clamp that they never reach.
    """
    trained = {node for index, node in enumerate(site.reads()) if index in places}
    frozen = {node for index, node in enumerate(site.reads()) if index not in places}

    def after(nodes: set[fx.Node]) -> set[fx.Node]:
        return reachable(nodes, lambda node: node.users, is_followed)

    def is_followed(node: fx.Node) -> bool:
        is_maximum = op_name(node) in ("amax", "max")  # before a softmax, it may well be detached
        return node in site.inside and holds_floats(node) and not is_maximum

    differentiated = {node for node in after(trained) & site.work if has_derivative(node, joint)}
    later = after(differentiated | (trained - frozen))
    return not all(_passes_gradient(node, joint) for node in later)


def has_derivative(node: fx.Node, joint: JointGraph) -> bool:
    return node in joint.call_of and bool(joint.call_of[node].backward)


def _passes_gradient(node: fx.Node, joint: JointGraph) -> bool:
    if _has_dynamic_float(node) or is_view(node):
        return not torch_private.is_detach(node)
    needs_none = node in joint.call_of and op_name(node) in _NEED_NO_DERIVATIVE
    return needs_none or has_derivative(node, joint)


def _has_dynamic_float(node: fx.Node) -> bool:
    return op_name(node) in _TAKE_DYNAMIC_FLOATS and torch_private.sequence_number(node) is None


def _change(view: fx.Node) -> tuple[bool, object, object]:
    """Whether it permutes, and from which shapes to which."""
    values = (torch_private.tensors_within(x.meta["val"]) for x in (view.all_input_nodes[0], view))
    before, after = (tuple(map(shape_of, tensors)) for tensors in values)
    return op_name(view) == "permute", before, after
