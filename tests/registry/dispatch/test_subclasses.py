"""Tensor subclasses, modes and hooks, in compiled models and in direct calls."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import mylib
from mylib.compile_backend.recorder import Recorder
from tests.compile_backend.test_backend import layer, layer_args
from tests.helpers import ALWAYS, kernels_that_run
from tests.kernels.matrix import Spread, each_op, make

aten = torch.ops.aten


def direct(x, w, b):
    return mylib.ops.linear(x, w, b, "gelu")


def compiled(function):
    return torch.compile(function, backend=Recorder(), options=ALWAYS)


WAYS = {
    "compiled": lambda: compiled(layer),
    "direct": lambda: direct,
    "direct and compiled": lambda: compiled(direct),
}
each_way = pytest.mark.parametrize("way", WAYS)


class Marked(Tensor): ...


class Doubling(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is F.gelu else result


class Halving(Tensor):
    """Made with `_make_subclass`: it has data of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            result = func(*args, **(kwargs or {}))
            result = result / 2 if func is aten.gelu.default else result
            return tree_map_only(Tensor, lambda y: Tensor._make_subclass(cls, y), result)


@each_way
def test_function_override(way):
    x, w, b = layer_args()
    with kernels_that_run() as ran:
        got = WAYS[way]()(x.as_subclass(Doubling), w, b)
    assert not ran
    assert way != "direct" or type(got) is Doubling
    torch.testing.assert_close(got.as_subclass(Tensor), 2 * layer(x, w, b))


class DoublingWeight(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return 2 * result if func is F.linear else result


def test_a_weights_override_takes_effect_once_in_a_fused_graph():
    x, w, b = layer_args()
    compiled = torch.compile(layer, backend="mylib", options=ALWAYS)
    weight = DoublingWeight(w, requires_grad=False)
    with kernels_that_run() as ran:
        got = compiled(x, weight, b)
    assert ran
    torch.testing.assert_close(got, layer(x, weight, b))
    assert not torch.allclose(got, layer(x, w, b))


@pytest.mark.parametrize("kind", [Marked, Doubling])
def test_function_subclass_has_the_type_that_inductor_gives(kind):
    x, w, b = layer_args()
    args = x.as_subclass(kind), w, b
    got, expected = (
        torch.compile(layer, backend="mylib", options=ALWAYS)(*args),
        torch.compile(layer)(*args),
    )
    assert type(got) is type(expected)
    assert kind is Doubling or type(got) is Marked
    torch.testing.assert_close(got.as_subclass(Tensor), layer(*args).as_subclass(Tensor))


@each_way
def test_dispatch_subclass(way):
    x, w, b = layer_args()
    with kernels_that_run() as ran:
        got = WAYS[way]()(Tensor._make_subclass(Halving, x), w, b)
    assert (type(got), ran) == (Halving, [])
    with torch._C._DisableTorchDispatch():
        torch.testing.assert_close(got.clone(), layer(x, w, b) / 2)


@pytest.mark.core
@each_way
@pytest.mark.parametrize("training", [False, True])
def test_traceable_wrapper_is_fused_after_unwrapping(way, training):
    x, w, b = layer_args()
    both = TwoTensor(x, 2 * x).requires_grad_(training)

    def step(function):
        out = function(both, w, b)
        return out, *(torch.autograd.grad(out, both, out.detach()) if training else ())

    with kernels_that_run() as ran:
        got = step(WAYS[way]())
    assert ("mylib::linear" in ran) == (way != "direct")
    for ours, theirs in zip(got, step(layer), strict=True):
        assert type(ours) is TwoTensor
        torch.testing.assert_close((ours.a, ours.b), (theirs.a, theirs.b))


def test_the_ops_own_entry_takes_a_wrapper_too():
    """That is what an exported program calls."""
    x, w, b = layer_args()
    got = torch.ops.mylib.linear(TwoTensor(x, -x), w, b, "gelu")
    torch.testing.assert_close(got.b, layer(-x, w, b))


@torch.no_grad()
def test_quantized_wrapper_lands_on_int8_linear():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/quantized_tensor.py"))
    model, x = example["quantize"](nn.Linear(32, 48)), randn(4, 32)

    def own_version(x):
        return mylib.ops.linear(x, model.weight, model.bias)

    for function in (compiled(model), own_version, compiled(own_version)):
        with kernels_that_run() as ran:
            torch.testing.assert_close(function(x), model(x))
        assert set(ran) == {"mylib::int8_linear"}


def test_function_mode():
    class Relu(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0].relu() if func is F.gelu else func(*args, **(kwargs or {}))

    args = layer_args()
    with kernels_that_run() as ran, Relu():
        got = compiled(layer)(*args)
    assert "mylib::linear" in ran
    torch.testing.assert_close(got, F.linear(*args).relu())


@pytest.mark.parametrize("kind", [TorchFunctionMode, TorchDispatchMode])
def test_a_mode_sees_a_direct_call_as_one_op(kind):
    def note(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {}))

    name = "__torch_function__" if kind is TorchFunctionMode else "__torch_dispatch__"
    args, seen = layer_args(), []
    with kernels_that_run() as ran, type("Noting", (kind,), {name: note})():
        got = direct(*args)
    assert [f for f in seen if isinstance(f, torch._ops.OpOverload)] == [
        torch.ops.mylib.linear.default
    ]
    assert "mylib::linear" in ran
    torch.testing.assert_close(got, layer(*args))


def flops(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        outputs = [y for y in tree_leaves(function(*args, **kwargs)) if y.requires_grad]
        torch.autograd.backward([y.sum() for y in outputs]) if outputs else None
    return counter.get_total_flops()


@each_op
def test_flops_of_a_direct_call(name):
    op, arguments = Spread(name), make(name)
    next(iter(arguments.values())).requires_grad_()
    count = flops(op, **arguments)
    assert count == flops(op.reference, **arguments)
    multiplies = any(word in name for word in ("linear", "attention", "conv", "experts", "state"))
    assert (count > 0) == ((multiplies and "frozen" not in name) or name == "gated_delta")


def test_flops_of_a_compiled_model():
    args = layer_args()
    assert flops(compiled(layer), *args) == flops(layer, *args) > 0


def test_module_hooks():
    model, seen = nn.Sequential(nn.Linear(24, 24), nn.GELU(), nn.Linear(24, 24)), []
    model[0].register_forward_hook(lambda module, args, out: seen.append(out))
    model[2].register_forward_pre_hook(lambda module, args: (args[0] + 1,))
    model[2].register_full_backward_hook(lambda module, before, after: (before[0] * 3,))
    x = randn(9, 24, requires_grad=True)

    def step(function):
        out = function(x)
        return out, seen.pop(), torch.autograd.grad(out.sum(), x)

    with kernels_that_run() as ran:
        got = step(compiled(model))
    assert "mylib::linear" in ran
    torch.testing.assert_close(got, step(model))
