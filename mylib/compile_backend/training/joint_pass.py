"""The pass over a joint graph, for ops that bring their own backward."""

from __future__ import annotations

from collections.abc import Callable

from torch import fx

from mylib.compile_backend import torch_private
from mylib.compile_backend.confirm.confirmer import Answers
from mylib.compile_backend.form.normalize import op_name
from mylib.compile_backend.fuse import fuse
from mylib.compile_backend.joint.derivatives import has_derivative
from mylib.compile_backend.joint.graph import JointGraph
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.report.decisions import JOINT, Decision
from mylib.compile_backend.select.selector import Choice
from mylib.compile_backend.training.joint_rewriter import JointRewriter
from mylib.registry.declare.op import FusedOp

_LARGEST_COPY = 32 << 20  # beyond it, a site would take much more memory than under Inductor
_TOO_COSTLY = (
    "its backward would need a copy of {} MB, since that tensor is an input or a result of the "
    "graph and may change"
)
_HIDDEN_WRITES = "it saves a tensor whose changes `.data` or an unsafe view hides from autograd"


def fuse_with_backward(
    graph: fx.Graph,
    ops: list[FusedOp],
    choose: Callable[[Site, list[bool]], Choice],
    on_failure: Callable[[str, Exception], None],
    confirmed: Answers,
    forced: bool,
) -> list[Decision]:
    """Gives what was not fused, and why. The later passes report the calls that it leaves."""
    rewriter = JointRewriter(JointGraph(graph))
    saved = rewriter.saved_tensors

    def choose_both(site: Site) -> Choice:
        if site.direct or not (backward := rewriter.backward_of(site)).outgoing:
            return Choice(None, "")  # the passes after the partitioner serve these
        if reason := _why_declined(site, backward.joint) or backward.why_irreplaceable():
            return Choice(None, reason)
        if saved.eager_reads_unversioned_alias(backward):
            return Choice(None, _HIDDEN_WRITES)
        choice = choose(site, backward.needs_grad())
        copied = saved.copied_bytes(backward) if choice.kernel and not forced else 0
        return Choice(None, _TOO_COSTLY.format(copied >> 20)) if copied > _LARGEST_COPY else choice

    decisions = fuse(rewriter, JOINT, ops, choose_both, on_failure, confirmed=confirmed)
    return [decision for decision in decisions if decision.reason and decision.status != "fused"]


def _why_declined(site: Site, joint: JointGraph) -> str | None:
    numbered = (node for node in site.work if torch_private.sequence_number(node) is not None)
    if len(set(map(torch_private.checkpoint_of, numbered))) > 1:
        return "a checkpoint's edge or selective checkpointing decides what is saved inside it"
    clamps = (node for node in site.inside if op_name(node) == "clamp_min")
    if any(has_derivative(node, joint) for node in clamps):  # the normal form calls that relu
        return "clamp and relu differ in their gradients at zero"
    return None
