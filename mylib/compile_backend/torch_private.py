"""Every use of torch's private interfaces in this package."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx as inductor
from torch._inductor import config as inductor_config
from torch._inductor import cpp_builder
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_HOOKS = ("pre_grad_custom_pass", "joint_custom_pre_pass", "post_grad_custom_pre_pass")

# Nodes and ops


def qualified_name(target: Any) -> str | None:
    return target._schema.name if isinstance(target, torch._ops.OpOverload) else None


def named_arguments(node: fx.Node) -> dict[str, Any] | None:
    """An op's arguments by the schema's names, defaults included."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    return arguments_by_name(node.target, node.args, node.kwargs)


def arguments_by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        formal.name: args[index]
        if index < len(args)
        else kwargs.get(formal.name, formal.default_value)
        for index, formal in enumerate(op._schema.arguments)
    }


def integer_parameters(op: Any) -> list[str]:
    """Those that take sizes, places or axes, alone or in a list."""
    formals = op._schema.arguments
    return [x.name for x in formals if re.search(r"\b(int|SymInt)\b", str(x.real_type))]


def constant_value(node: fx.Node) -> Any:
    """A small tensor constant as lists. Anything else equals nothing."""
    module = node.graph.owning_module
    value = operator.attrgetter(str(node.target))(module) if module is not None else None
    value = getattr(value, "constant", value)
    if type(value) is not Tensor or value.numel() > 256:
        return object()
    with outside_tracing():
        return value.tolist()


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and "tangents" in node.name


def is_joint(graph: fx.Graph) -> bool:
    """Whether the graph holds a forward and a backward pass."""
    return any(map(is_tangent, graph.find_nodes(op="placeholder")))


def written_inputs(graph: fx.Graph) -> set[Any]:
    """Of a graph from AOTAutograd, which leaves some writes to its wrapper."""
    returned = pytree.tree_leaves(graph.output_node().meta.get("desc"))
    origins = [getattr(output, "mutated_input", None) for output in returned]
    inputs = graph.find_nodes(op="placeholder")
    by_wrapper = {node for node in inputs if node.meta.get("desc", node) in origins}
    return by_wrapper | {node.args[0] for node in graph.nodes if mutates(node)}


def drop_dead_nodes(graph: fx.Graph) -> None:
    graph.eliminate_dead_code()
    if graph.owning_module is not None:
        graph.owning_module.recompile()


def device_of(node: fx.Node) -> torch.device:
    return pytree.tree_leaves(node.meta["val"])[0].device


def propagate(node: fx.Node) -> None:
    """Gives a new node its fake value, and pins the strides with which Inductor will call it."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    with fake_mode_of(node.all_input_nodes), torch.no_grad():
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    if torch.Tag.needs_exact_strides in getattr(node.target, "tags", ()):
        node.meta["eager_input_vals"] = args, kwargs


def tensors_within(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]


def overrides_functions(value: Any) -> bool:
    """A subclass that stays wrapped at run time. Calling a custom op on one crashes."""
    plain = not isinstance(value, Tensor) or type(value) in (Tensor, torch.nn.Parameter, FakeTensor)
    return not plain and not is_traceable_wrapper_subclass(value)


# Symbolic numbers


def expression(value: Any) -> Any:
    """A plain number, or a SymPy expression, which can be compared with no guard."""
    if not isinstance(value, _SYMBOLIC):
        return value
    return hint(value) if value.node.expr.is_number else value.node.expr


def is_symbolic(value: Any) -> bool:
    return isinstance(value, _SYMBOLIC)


def hint(value: Any) -> Any:
    """The value in the call that is being compiled, or None if that depends on data."""
    if isinstance(value, tuple):
        return tuple(map(hint, value))
    return value.node.hint if isinstance(value, _SYMBOLIC) else value


def has_hints(values: Iterable[Any]) -> bool:
    return all(None not in hint(x.shape + x.stride()) for x in values if isinstance(x, Tensor))


def at_hint(fake: Tensor) -> Tensor:
    shape, strides = hint(fake.shape), hint(fake.stride())
    return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)


def python_floats(dynamo_graph: fx.Graph) -> dict[int, torch.SymFloat]:
    """Under dynamic shapes, Dynamo passes Python floats as 0-d tensors. These are, by position."""
    floats = {}
    for index, node in enumerate(dynamo_graph.find_nodes(op="placeholder")):
        memo = getattr(node.meta.get("example_value"), "item_memo", None)
        was_float = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        if was_float and isinstance(memo, torch.SymFloat):
            floats[index] = memo
    return floats


def input_position(placeholder: fx.Node) -> int | None:
    """Which of Dynamo's inputs this is, or is a part of."""
    origin = placeholder.meta.get("desc")
    while isinstance(origin, SubclassGetAttrAOTInput):
        origin = origin.base
    return origin.idx if isinstance(origin, PlainAOTInput) else None


def is_restart(problem: Exception) -> bool:
    return isinstance(problem, RestartAnalysis)


def rounded(number: float, dtype: torch.dtype) -> float:
    with outside_tracing():
        return torch.tensor(number, dtype=torch.float64).to(dtype).item()


# Fake tensors and tracing


def mode_of(nodes: Iterable[fx.Node]) -> Any:
    values = (x for node in nodes for x in pytree.tree_leaves(node.meta.get("val")))
    return next(
        (x.fake_mode for x in values if isinstance(x, FakeTensor)), contextlib.nullcontext()
    )


@contextlib.contextmanager
def fake_mode_of(nodes: Iterable[fx.Node]) -> Iterator[None]:
    with mode_of(nodes), enable_python_dispatcher(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    with (
        unset_fake_temporarily(),
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._guards.tracing(None),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        _disable_saved_tensors_hooks_during_tracing(),
        torch.autograd.set_detect_anomaly(False),
    ):
        yield


class observing_ops(TorchDispatchMode):
    """Calls `observer(op, args, kwargs)` in place of each ATen op."""

    supports_higher_order_operators = True

    def __init__(self, observer: Callable[..., Any]) -> None:
        super().__init__()
        self._observer = observer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._observer(op, args, kwargs or {})


@contextlib.contextmanager
def fresh_fake_mode() -> Iterator[None]:
    with outside_tracing(), FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv()):
        yield


def trace_to_aten(function: Callable[..., Any], fakes: Sequence[Any]) -> fx.GraphModule:
    """As Inductor would see the function: functional, and with its decompositions."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        enable_python_dispatcher(),
        torch._guards.tracing(None),
        _quiet(),
    ):
        fakes = [
            x.new_empty_strided(x.shape, x.stride()) if isinstance(x, Tensor) else x for x in fakes
        ]
        module = make_fx(function, select_decomp_table())(*fakes)
        if any(map(mutates, module.graph.nodes)):
            module = make_fx(torch.func.functionalize(module), select_decomp_table())(*fakes)
    module.graph.eliminate_dead_code()
    return module


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A fake kernel logs its errors, but for us a reference that refuses operands is an answer."""
    log = logging.getLogger(FakeTensor.__module__)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


# Inductor and Dynamo


class _Pass(CustomGraphPass):
    def __init__(
        self, before: Sequence[Any], ours: Callable[[fx.Graph], None], key: Callable[[], str]
    ) -> None:
        self._before, self._ours, self._key = before, ours, key

    def __call__(self, graph: fx.Graph) -> None:
        for earlier in self._before:
            earlier(graph)
        self._ours(graph)

    def uuid(self) -> Any:
        keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self._before]
        return None if None in keys else repr((*keys, self._key()))

    def __deepcopy__(self, memo: Any) -> _Pass:  # Inductor copies its config
        return self

    def __reduce__(self) -> Any:  # torch 2.11 pickles the pre-grad hook into its cache keys
        return str, (self.uuid(),)


def pass_after_users(
    hook: str, config: dict[str, Any], run: Callable[[fx.Graph], None], key: Callable[[], str]
) -> Any:
    users = config.get(hook, getattr(inductor_config, hook))
    if isinstance(users, list | tuple):
        return [*users, _Pass([], run, key)]
    if users is not None and hasattr(torch._inductor.custom_graph_pass, "get_custom_graph_passes"):
        return [users, _Pass([], run, key)]
    return _Pass([] if users is None else [users], run, key)  # before torch took lists


def inductor_settings(mode: str | None, options: dict[str, Any]) -> Any:
    """Expands the mode and validates the options. The result has `config` and `reset()`."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def inductor_has_compiler() -> bool:
    try:
        return bool(cpp_builder.get_cpp_compiler())
    except (RuntimeError, OSError):
        return False


def is_freezing() -> bool:
    return bool(inductor_config.freezing)


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], lower: Any, config: dict[str, Any]
) -> Any:
    return inductor.compile_fx(module, inputs, inner_compile=lower, config_patches=config)


def lower_with_inductor(*args: Any, **kwargs: Any) -> Any:
    return inductor.compile_fx_inner(*args, **kwargs)


def lower_to_python(module: fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
    """Runs the post-grad hook as Inductor would, and stops there."""
    hook: Any = inductor_config.post_grad_custom_pre_pass
    ours = hook[-1] if isinstance(hook, list) else hook
    inductor.view_to_reshape(module)
    graphs = [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    with detect_fake_mode(inputs) or contextlib.nullcontext():
        for inner in reversed(graphs):
            if ours is not None:
                ours(inner.graph)
            inner.recompile()

    def run(*args: Any) -> Any:
        with torch._C.DisableTorchFunction():  # Dynamo has traced the overrides already
            plain = [x.as_subclass(Tensor) if overrides_functions(x) else x for x in args]
            return module.forward(*plain)

    return make_boxed_func(run)


def compile_with_inductor(function: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """Without Dynamo, which is busy with the graph that asks. Only the tensors may vary."""
    places = [index for index, arg in enumerate(args) if isinstance(arg, Tensor)]

    def of_tensors(*tensors: Tensor) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return pytree.tree_leaves(function(*(given.get(i, arg) for i, arg in enumerate(args))))

    tensors = [args[index].detach() for index in places]

    def build() -> Any:
        with (
            torch.no_grad(),
            inductor_config.patch(dict.fromkeys(_HOOKS)),
        ):
            return inductor.compile_fx(make_fx(of_tensors, tracing_mode="fake")(*tensors), tensors)

    # The state of the compile that is under way is thread-local.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(build).result()
    return lambda *values: compiled(*(values[index] for index in places))


@contextlib.contextmanager
def uncached(**config: Any) -> Iterator[None]:
    with (
        inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False, **config),
        functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        yield


def eager_backward() -> Any:
    return functorch_config.patch(force_non_lazy_backward_lowering=True)


def trace_artifact(name: str, make_json: Callable[[], str]) -> None:
    """For `TORCH_TRACE` and tlparse."""
    metadata = {"name": name, "encoding": "json"}
    torch._logging.trace_structured("artifact", lambda: metadata, payload_fn=make_json)


def code_being_compiled() -> CodeType | None:
    try:
        return InstructionTranslator.current_tx().f_code
    except AttributeError:  # called outside Dynamo
        return None


def forget_compiled(code: CodeType) -> None:
    torch._dynamo.eval_frame.reset_code(code)


def unlimited_recompiles() -> Any:
    return torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)


def inductor_setting(name: str, config: dict[str, Any]) -> Any:
    """From the options of this compile, or else from Inductor's global config."""
    return config.get(name, getattr(inductor_config, name, None))


def is_deterministic(config: dict[str, Any]) -> bool:
    asked = inductor_setting("deterministic", config)
    return bool(asked) or torch.are_deterministic_algorithms_enabled()
