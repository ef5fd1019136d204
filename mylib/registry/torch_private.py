"""Every use of torch's private interfaces in this package."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._library import simple_registry
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode

from mylib.registry.lists import map_tensors

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def is_plain(tensor: torch.Tensor) -> bool:
    """A dense tensor of no subclass, or a tracer's stand-in for one."""
    if type(tensor) not in _PLAIN or tensor.is_nested:
        return False
    # Dynamo traces only dense tensors, and within a backward it refuses to tell their layout.
    return torch.compiler.is_dynamo_compiling() or tensor.layout == torch.strided


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def constant_under_dynamo(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_under_dynamo
def has_own_version(kind: type, op: str) -> bool:
    """Whether `torch.library.register_torch_dispatch` gave the subclass a rule for the op."""
    return simple_registry.singleton.find(op).torch_dispatch_rules.find(kind) is not None


def counts_flops() -> bool:
    """Under a `FlopCounterMode`. Importing that to give it formulas would import Triton."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def inside_transform() -> bool:
    """Under `torch.func` or forward-mode autograd."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()


def was_written(fresh: torch.Tensor) -> bool:
    return fresh._version > 0


def destroy(library: torch.library.Library, overload: Any, keep_others: bool) -> None:
    """torch would drop the whole packet, and make new objects for the overloads that remain.

    Graphs and Dynamo know an overload by its identity.
    """
    packet, name = overload.overloadpacket, overload._overloadname
    library._destroy()
    # Once the library is collected, torch would drop the packet again, which may be a newer op's.
    torch.library._defs -= library._op_defs
    library._op_defs.clear()
    library._op_impls.clear()
    signatures = torch.fx.operator_schemas._SCHEMA_TO_SIGNATURE_CACHE
    signatures.pop((overload._schema.name, overload._schema.overload_name), None)
    if keep_others:
        namespace = getattr(torch.ops, overload.namespace)
        setattr(namespace, packet.__name__, packet)
        if packet.__name__ not in namespace._dir:
            namespace._dir.append(packet.__name__)
        delattr(packet, name)
        packet._dir.remove(name)
        torch._ops._refresh_packet(packet)


def overload_for(packet: Any, args: Any, kwargs: Any) -> Any:
    """The one that a call of `torch.ops.ns.op` means."""
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def functions_of_custom_op(value: Any) -> list[Any]:
    """Of an op from `torch.library.custom_op` or `triton_op`, the declaring function first."""
    if not isinstance(value, torch.library.CustomOpDef):
        return []
    return [inspect.unwrap(value._init_fn), *value._backend_fns.values()]


def uses_cxx11_abi() -> bool:
    return torch._C._GLIBCXX_USE_CXX11_ABI


@contextlib.contextmanager
def faked(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments as fake tensors, out of sight of the profiler and the user's modes."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False  # it is global, and would keep an entry for each size for good
    with _unobserved(), mode:
        yield map_tensors(
            lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device),
            arguments,
        )


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    keys = torch._C.DispatchKey
    # Inside a kernel the Python keys may be switched off, and fake tensors need them.
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._SetExcludeDispatchKeyGuard(keys.Python, False),
    ):
        yield


def current_compile() -> object | None:
    """An object that stands for Dynamo's compile of one frame, while that is under way."""
    return torch._guards.CompileContext.try_get()


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """The same state of the dispatcher, whether or not a compile or a user's mode is active."""
    with (
        _unobserved(),
        no_python_dispatcher(),
        torch._guards.tracing(None),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


@contextlib.contextmanager
def watched_fake_mode(note: Callable[..., None]) -> Iterator[None]:
    """`note` gets each ATen call with its arguments, and then its result."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # which imports SymPy

    log = logging.getLogger(FakeTensor.__module__)  # it would print the errors that we expect
    was_disabled, log.disabled = log.disabled, True
    try:
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()), _Watch(note):
            yield
    finally:
        log.disabled = was_disabled


class _Watch(TorchDispatchMode):
    def __init__(self, note: Callable[..., None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note(func, args, kwargs)
        reads_constant = func is torch.ops.aten._local_scalar_dense.default and not is_fake(args[0])
        with _unobserved() if reads_constant else contextlib.nullcontext():
            result = func(*args, **(kwargs or {}))
        self._note(result)
        return result


def below_autograd() -> Any:
    return torch._C._AutoDispatchBelowAutograd()


def is_known(condition: Any) -> bool:
    """Whether it holds in every call. Asking adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which imports SymPy

    return statically_known_true(condition)
