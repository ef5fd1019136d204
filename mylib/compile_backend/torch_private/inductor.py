"""Inductor's hooks, settings and entry points."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx as inductor
from torch._inductor import config as inductor_config
from torch._inductor import cpp_builder, cpu_vec_isa
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from mylib.compile_backend.torch_private.values import overrides_functions

_HOOKS = ("pre_grad_custom_pass", "joint_custom_pre_pass", "post_grad_custom_pre_pass")
_USUAL_CHUNK, _SHORTEST_PARALLEL_LOOP = 512, 16384
_TUNING = (
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_pointwise",
    "coordinate_descent_tuning",
)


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


def inductor_setting(name: str, config: dict[str, Any]) -> Any:
    """From the options of this compile, or else from Inductor's global config."""
    return config.get(name, getattr(inductor_config, name, None))


def with_short_loops_serial(config: dict[str, Any]) -> dict[str, Any]:
    """Inductor starts threads for 512 iterations each, which ends a plan's parallel region.

    Only for static sizes: it decides by those of the first call.
    """
    name = "cpp.min_chunk_size"
    if name in config or inductor_config.cpp.min_chunk_size != _USUAL_CHUNK:
        return config
    return config | {name: max(_USUAL_CHUNK, _SHORTEST_PARALLEL_LOOP // torch.get_num_threads())}


def is_deterministic(config: dict[str, Any]) -> bool:
    asked = inductor_setting("deterministic", config)
    return bool(asked) or torch.are_deterministic_algorithms_enabled()


def tuning() -> dict[str, bool]:
    """The settings, among those that are on, that make Inductor search for faster kernels."""
    return {name: True for name in _TUNING if getattr(inductor_config, name)}


def uses_cuda_graphs() -> bool:
    return bool(inductor_config.triton.cudagraphs)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def inductor_cache_folder() -> Path:
    return Path(cache_dir())


def is_freezing() -> bool:
    return bool(inductor_config.freezing)


def inductor_has_compiler() -> bool:
    try:
        return bool(cpp_builder.get_cpp_compiler())
    except (RuntimeError, OSError):
        return False


def has_probed_vector_instructions() -> bool:
    return cpu_vec_isa.valid_vec_isa_list.cache_info().currsize > 0


def trust_vector_instructions(compiler: list[str]) -> None:
    """`compiler` is known to build `at::vec` for them, so Inductor need not try that."""
    if inductor_config.cpp.vec_isa_ok is None and compiler == [cpp_builder.get_cpp_compiler()]:
        with inductor_config.patch({"cpp.vec_isa_ok": True}):
            cpu_vec_isa.valid_vec_isa_list()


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
            # Inductor's outputs are no views to autograd, which would forbid writing to those.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return module.forward(*plain)

    return make_boxed_func(run)


def compile_with_inductor(function: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """Without Dynamo, which is busy with the graph that asks. Only the tensors may vary."""
    has_lists = any(isinstance(arg, list | tuple) for arg in args)
    args, tree = pytree.tree_flatten(list(args))
    places = [index for index, arg in enumerate(args) if isinstance(arg, Tensor)]

    def of_tensors(*tensors: Tensor) -> Any:
        given = dict(zip(places, tensors, strict=True))
        leaves = [given.get(index, arg) for index, arg in enumerate(args)]
        return pytree.tree_leaves(function(*pytree.tree_unflatten(leaves, tree)))

    tensors = [args[index].detach() for index in places]

    settings = dict.fromkeys(_HOOKS) | tuning() | {"triton.cudagraphs": False}

    def build() -> Any:
        with torch.no_grad(), inductor_config.patch(settings):
            return inductor.compile_fx(make_fx(of_tensors, tracing_mode="fake")(*tensors), tensors)

    # The state of the compile that is under way is thread-local.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(build).result()

    def call(*values: Any) -> Any:
        leaves = pytree.tree_leaves(values) if has_lists else values  # it is timed
        return compiled(*(leaves[index] for index in places))

    return call


@contextlib.contextmanager
def uncached(**config: Any) -> Iterator[None]:
    with (
        inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False, **config),
        functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        yield


def eager_backward() -> Any:
    return functorch_config.patch(force_non_lazy_backward_lowering=True)
