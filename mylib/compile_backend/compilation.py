"""One Dynamo graph's way through Inductor, with our pass at three of its hooks."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from mylib.compile_backend import dynamo_nodes, overrides, torch_private
from mylib.compile_backend.confirm.confirmer import Answers
from mylib.compile_backend.form.normalize import PYTHON_FLOAT
from mylib.compile_backend.fuse import fuse
from mylib.compile_backend.match.sites import Site
from mylib.compile_backend.options import Options
from mylib.compile_backend.planning.planner import Planner
from mylib.compile_backend.report import records
from mylib.compile_backend.report.decisions import JOINT, Stage, places_in, source_line
from mylib.compile_backend.report.journal import Journal
from mylib.compile_backend.rewrite.rewriter import Rewriter
from mylib.compile_backend.select import retiming, verdicts
from mylib.compile_backend.select.selector import Choice, Selector
from mylib.compile_backend.training.convolutions import has_convolutions, split_gradients
from mylib.compile_backend.training.dropout import (
    save_seeds_not_masks,
    seed_dropout,
    spell_out_draws,
)
from mylib.compile_backend.training.joint_pass import fuse_with_backward
from mylib.compile_backend.training.overwritten import save_old_values
from mylib.compile_backend.training.recompute import decode_weights_again
from mylib.compile_backend.training.unfold import unfold_layers
from mylib.registry.declare.op import FusedOp
from mylib.registry.errors import BuildError, warn_once
from mylib.registry.fingerprint import digest, own_source
from mylib.registry.host import machine
from mylib.registry.steps import primitives


class _Uncacheable(BaseException):
    """Leaves Inductor before it stores a graph that a failure of ours has shaped.

    Not an `Exception`, which Inductor would wrap.
    """


class Compilation:
    def __init__(
        self,
        options: Options,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        config: dict[str, Any],
        confirmed: defaultdict[Stage, Answers],
    ) -> None:
        self.journal = Journal()
        self.planner = Planner(options.strict)
        self.veto: Callable[[Site, Stage], bool] | None = None
        """Asked before a site gets its kernel. Inductor's caches do not know of it."""
        self._options = options
        self._module = module
        self._confirmed = confirmed
        self._ops = options.ops()
        self._overridden = overrides.are_active(module, example_inputs)
        # Ranks must agree and deterministic runs must repeat, which timings cannot promise.
        repeatable = machine.is_distributed() or torch_private.is_deterministic(config)
        self._policy = "rules" if options.select == "auto" and repeatable else options.select
        self._name = digest(module.code)
        self._attempt = retiming.attempt(self._name) if self._policy == "auto" else retiming.FIRST
        self._selector = Selector(options.select, self._policy, self._fail, self._attempt.is_busy)
        self._floats = torch_private.python_floats(module.graph)
        self._late_pass = torch_private.inductor_setting("post_grad_custom_pre_pass", config)
        # Inductor's caches take equal graphs from different lines for one.
        self._lines = [x[:2] for x in places_in(module.graph)] if options.names_places() else None
        self._seeded = self._devices_with_own_dropout(config)
        self._failed = False
        self._stage: Stage = "inference"
        self._lowering: fx.Graph | None = None
        """The graph that Inductor is compiling with its caches on."""
        self._overwritten: set[str] | None = None
        """The inputs that only the forward pass writes to, once the joint graph has been seen."""
        self._key = functools.cache(self._cache_key)
        self.record = self._record(config) if records.are_wanted() else None

    def _record(self, config: dict[str, Any]) -> records.Record:
        inputs = map(dynamo_nodes.example, self._module.graph.find_nodes(op="placeholder"))
        layouts = [(x, dynamo_nodes.sizes_of(x), getattr(x, "requires_grad", None)) for x in inputs]
        modes = torch.is_grad_enabled(), dynamo_nodes.autocast_state()
        key = digest(self._key(), self._name, layouts, modes, config)
        return records.Record(
            key, places_in(self._module.graph), self.journal, self.planner.declined
        )

    def _devices_with_own_dropout(self, config: dict[str, Any]) -> tuple[str, ...]:
        """On CUDA, Inductor would no longer turn hand-written attention into SDPA."""
        takes_steps = any(walk.yields for op in self._ops for walk in op.matchers)
        as_eager = torch_private.inductor_setting("fallback_random", config)
        if as_eager or self._overridden or not takes_steps:
            return ()
        return ("cpu", "cuda") if self._policy == "always" else ("cpu",)

    def hooks(self, config: dict[str, Any]) -> dict[str, Any]:
        """`config`, with our pass after any that the user set."""
        hooks = {
            "pre_grad_custom_pass": self._pre_grad,
            "joint_custom_pre_pass": self._joint,
            "post_grad_custom_pre_pass": self._post_grad,
        }
        return config | {
            name: torch_private.pass_after_users(name, config, run, self._key)
            for name, run in hooks.items()
        }

    def lower(
        self, compiler: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps Inductor's compile of each inference, forward and backward graph."""
        graph = self._lower(compiler, module, *args, **kwargs)
        if kwargs.get("is_backward"):  # it may be compiled long after the forward graph
            self.planner.attach(graph)
        return graph

    def _lower(
        self, compiler: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any
    ) -> Any:
        training: Stage = "backward" if kwargs.get("is_backward") else "forward"
        self._stage = "inference" if kwargs.get("is_inference") else training
        if self._stage == "forward" and self._ops:
            self._save_old_values(module)
        if not self._failed:
            backup, recorded = torch_private.Backup(module), self.journal.mark()
            self._lowering = module.graph
            try:
                return compiler(module, *args, **kwargs)
            except _Uncacheable:
                backup.restore()
                self.journal.roll_back(recorded)
            finally:
                self._lowering = None
        with torch_private.uncached():
            return compiler(module, *args, **kwargs)

    def _save_old_values(self, forward: fx.GraphModule) -> None:
        """Before Inductor looks in its cache, whose key does not say which inputs are written."""
        if self._overwritten is None:
            raise RuntimeError("Inductor did not show the joint graph, or not its inputs' roles")
        save_old_values(forward, self._overwritten)

    def _pre_grad(self, graph: fx.Graph) -> None:
        """As a hook, this is skipped where AOTAutograd's cache has the graph."""
        if graph is not self._module.graph or not self._ops:
            return
        try:
            for module in (self._module, *dynamo_nodes.checkpoints_in(self._module)):
                unfold_layers(module)
            seed_dropout(self._module, self._seeded)
        except Exception as problem:
            self._fail("preparing Dynamo's graph", problem)

    def _joint(self, graph: fx.Graph) -> None:
        """Inference graphs are taken here, before Inductor's own patterns rewrite them."""
        if torch_private.is_outermost(graph):
            for node in graph.find_nodes(op="placeholder"):  # the forward graph inherits the marks
                if (position := torch_private.input_position(node)) in self._floats:
                    node.meta[PYTHON_FLOAT] = self._floats[position]
            self._overwritten = torch_private.written_by_forward_alone(graph)
        if not torch_private.is_joint(graph):
            self._fuse(graph, "inference", self._ops)
            if self._late_pass and any(d.status == "fused" for d in self.journal.decisions):
                _warn_of_late_pass()
        elif self._ops:
            self._fuse_with_backward(graph)
            decode_weights_again(graph)
            save_seeds_not_masks(graph)
            self._fuse_convolutions(graph)

    def _fuse_with_backward(self, graph: fx.Graph) -> None:
        """An op's own backward saves less, so it must be there before the partitioner."""
        ops = [op for op in self._ops if op.gradient is not None]
        if not ops or not torch_private.is_outermost(graph):
            return
        how = self._choose, self._fail, self._confirmed[JOINT], self._policy == "always"
        try:
            self.journal.record(fuse_with_backward(graph, ops, *how))
        except Exception as problem:
            self._fail("rewriting a joint graph", problem)

    def _fuse_convolutions(self, graph: fx.Graph) -> None:
        """A layout of our own must be settled before it is settled what is saved."""
        ops = [op for op in self._ops if op.sets_layout]
        if has_convolutions(graph, ops):
            self._stage = "forward"
            split_gradients(graph)
            self._fuse(graph, "forward", ops)

    def _post_grad(self, graph: fx.Graph) -> None:
        """Training graphs are taken here, once it is settled what the backward pass keeps."""
        if self._stage != "inference":
            self._fuse(graph, self._stage, [op for op in self._ops if not op.sets_layout])
        spell_out_draws(graph)
        if self.record is not None:
            self.record.save()
        if self._selector.was_disturbed:
            retiming.postpone(self._name, self._attempt)
        if self._failed and graph is self._lowering:
            raise _Uncacheable

    def _fuse(self, graph: fx.Graph, stage: Stage, ops: list[FusedOp]) -> None:
        allowed = self._options.allowed() if stage == "inference" else []
        how = self._choose, self._fail, allowed, self._foresee, self._confirmed[stage]
        try:
            self.journal.record_pass(
                graph,
                stage,
                lambda: fuse(Rewriter(graph), stage, ops, *how),
            )
        except Exception as problem:
            self._fail("rewriting a graph", problem)

    def _foresee(self, sites: Collection[Site]) -> None:
        if not self._overridden and not self._lines:
            self._selector.foresee(sites)

    def _choose(self, site: Site, needs_grad: list[bool] | None = None) -> Choice:
        if self._overridden:
            return Choice(None, "an input is a tensor subclass with its own __torch_function__")
        # A direct call that stayed would pick its kernel at run time.
        off = Choice(None, "mylib.disable names this place", inlined=site.direct)
        if self._lines and self._options.disables_place(site.op, *source_line(min(site.work))):
            return off
        stage: Stage = self._stage if needs_grad is None else JOINT
        choice = self._selector(site, needs_grad)
        if choice.kernel is not None and self.veto is not None and self.veto(site, stage):
            return Choice(None, "mylib.verify runs without it", inlined=site.direct)
        return choice

    def _fail(self, doing: str, problem: Exception) -> None:
        if self._options.strict or torch_private.is_restart(problem):
            raise problem
        self._failed = True
        warn_once(
            str(problem)
            if isinstance(problem, BuildError)
            else f"mylib failed while {doing}, and left that to Inductor "
            f"({type(problem).__name__}: {problem}). The option mylib.strict shows the traceback."
        )

    def _cache_key(self) -> str:
        """All that Inductor's caches know of us. Not the verdicts: the first run adds to those."""
        return digest(
            own_source(),
            self._options.model_dump(),
            self._policy,
            [op.fingerprint() for op in self._ops],
            primitives.digest(primitives.of_users()),
            machine.identity(),
            machine.interpreting(),
            verdicts.epoch() if self._policy == "auto" else None,
            self._attempt.number,
            self._overridden,
            sorted(self._floats),
            self._lines,
        )


@functools.cache  # once: Dynamo resets Python's own filter around every compile
def _warn_of_late_pass() -> None:
    warnings.warn(
        "In inference, mylib fuses before post_grad_custom_pre_pass runs, so your pass does not "
        "see the nodes that were fused. Set it as joint_custom_pre_pass to run before mylib.",
        stacklevel=2,
    )
