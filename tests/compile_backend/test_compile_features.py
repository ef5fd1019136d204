"""The rest of torch.compile, export, threads, forks, and a torch whose interfaces have moved."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch._inductor import config as inductor_config

import mylib
from mylib.compile_backend import compilation, torch_private
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.select import timing
from mylib.tools.models.demo import Block
from tests.compile_backend.test_backend import compiled, layer, layer_args, run
from tests.helpers import ALWAYS, fused, kernels_that_run, python, trained


def branching(x, w, b):
    return torch.cond(x.sum() > 0, layer, lambda x, w, b: F.linear(x, w).relu(), (x, w, b))


@pytest.mark.core
@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign):
    x, w, b = layer_args()
    args = sign * x.abs(), w, b
    got, ran = run(compiled(branching, fullgraph=True), *args)
    assert ran == ["mylib::linear"]
    torch.testing.assert_close(got, branching(*args))


def test_cond_in_training():
    assert trained(branching, *layer_args()).counts()["mylib::linear"] >= 2


def test_a_direct_call_in_a_backward_that_dynamo_traces():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            context.save_for_backward(w)
            return x @ w

        @staticmethod
        def backward(context, grad):
            return mylib.ops.linear(grad, *context.saved_tensors), None

    x, w = randn(9, 24, requires_grad=True), randn(24, 16)
    y = torch.compile(Product.apply, backend=Recorder(), options=ALWAYS, fullgraph=True)(x, w)
    with kernels_that_run() as ran:
        y.backward(grad := randn(9, 16))
    assert ran == ["mylib::linear"]
    torch.testing.assert_close(x.grad, grad @ w.T)


def test_graph_break_inside_a_pattern():
    def model(x, w, b):
        h = F.linear(x, w, b)
        torch._dynamo.graph_break()
        return F.gelu(h).flip(1).cumsum(1).flip(1)

    assert fused(model, *layer_args()).counts() == {"mylib::linear": 1, "mylib::reverse_cumsum": 1}


def normed(x, w, b):
    return F.rms_norm(layer(x, w, b), (24,), b, 1e-6)


def direct(x, w, b):
    return mylib.ops.rms_norm(mylib.ops.linear(x, w, b, "gelu"), b)


TRANSFORMS = {
    "vmap": lambda f: torch.vmap(f, (0, None, None)),
    "grad": lambda f: torch.func.grad(lambda *xs: f(*xs).sin().sum(), (0, 1)),
    "jvp": lambda f: lambda *xs: torch.func.jvp(f, xs, xs),
    "per-sample gradients": lambda f: torch.vmap(TRANSFORMS["grad"](f), (0, None, None)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("function", [normed, direct])
def test_func_transforms(transform, function):
    args, model = layer_args(), TRANSFORMS[transform](function)
    got, ran = run(torch.compile(model, backend=Recorder(), options=ALWAYS, fullgraph=True), *args)
    assert {"mylib::linear", "mylib::qkv_linear"} & set(ran)
    torch.testing.assert_close(got, TRANSFORMS[transform](normed)(*args), rtol=1e-4, atol=1e-4)


def test_deterministic_mode_times_nothing(monkeypatch):
    monkeypatch.setattr(timing, "Trial", None)
    torch.use_deterministic_algorithms(True)
    try:
        args = randn(64, 256), randn(256, 256) / 16, randn(256)
        assert trained(layer, *args, options={"mylib.strict": True}).counts()["mylib::linear"] == 3
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("in_options", [True, False])
def test_inductors_deterministic_option_times_nothing(monkeypatch, in_options):
    monkeypatch.setattr(timing, "Trial", None)
    args = randn(64, 256), randn(256, 256) / 16, randn(256)
    options = {"mylib.strict": True} | ({"deterministic": True} if in_options else {})
    with inductor_config.patch(deterministic=not in_options), torch_private.uncached():
        assert run(compiled(layer, options), *args)[1] == ["mylib::linear"]


@pytest.mark.parametrize("in_options", [True, False])
def test_a_pass_that_misses_fused_nodes_gets_one_warning(recwarn, in_options):
    def warnings_after(function, hook, training=False):
        seen.clear()
        setting = {hook: lambda graph: seen.append(str(graph))}
        with inductor_config.patch({} if in_options else setting):
            model = compiled(function, ALWAYS | (setting if in_options else {}))
            model(*(x.requires_grad_(training) for x in layer_args()))
        torch.compiler.reset()
        return [w.category for w in recwarn if "joint_custom_pre_pass" in str(w.message)]

    def product(x, w, b):
        return F.linear(x, w, b)

    seen = []
    compilation._warn_of_late_pass.cache_clear()
    assert not warnings_after(lambda x, w, b: x.sort(), "post_grad_custom_pre_pass")
    assert not warnings_after(product, "post_grad_custom_pre_pass", training=True)
    assert "addmm" in seen[0]
    assert not warnings_after(product, "joint_custom_pre_pass")
    assert "addmm" in seen[0]
    for _ in range(2):
        assert warnings_after(product, "post_grad_custom_pre_pass") == [UserWarning]
        assert "addmm" not in seen[0]


def test_calls_from_several_threads():
    block, inputs = Block(32, 2).eval(), randn(16, 3, 5, 32)
    model = compiled(block, dynamic=True, fullgraph=True)

    @torch.no_grad()
    def call(x):
        return model(x.clone())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:  # the first calls too
        got = list(pool.map(call, inputs))
    with kernels_that_run() as ran:
        assert all(map(torch.equal, got, map(call, inputs)))
    assert "mylib::attention" in ran
    torch.testing.assert_close(got[7], block(inputs[7]))


def test_fork_after_first_use():
    """As in any use of torch, the child must not enter its parent's thread pool."""
    code = """
        import os, signal, torch, mylib
        x = torch.randn(300, 300)
        expected = mylib.ops.linear(x, x)
        if os.fork() == 0:
            signal.alarm(600)
            torch.set_num_threads(1)
            torch.testing.assert_close(mylib.ops.linear(x, x), expected)
            torch.testing.assert_close(mylib.ops.glu(x, x), x.sigmoid() * x * x)
            loaded = torch._C._dispatch_has_kernel_for_dispatch_key("mylib::glu__cpp", "CPU")
            os._exit(0 if loaded else 1)
        print(os.wait()[1])
    """
    assert python(code).stdout.split() == ["0"]


class Direct(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(24, 24)

    def forward(self, x):
        h = direct(x, self.linear.weight, self.linear.bias)
        return mylib.ops.discounted_cumsum(mylib.ops.attention(h, h, h, causal=True), 0.9, 1)


def test_exported_program_loads_in_a_new_process(tmp_path):
    model, other = Direct(), randn(5, 17, 24)
    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
    program = torch.export.export(model, (randn(2, 9, 24),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((other, model(other)), tmp_path / "values.pt")
    code = """
        import torch, mylib
        x, expected = torch.load("values.pt")
        with torch.profiler.profile() as profile:
            assert torch.equal(torch.export.load("model.pt2").module()(x), expected)
        print(*{event.name for event in profile.events()})
    """
    ran = python(code, cwd=tmp_path).stdout.split()
    assert {"mylib::linear__cpp", "mylib::discounted_cumsum__cpp"} <= set(ran)


@pytest.mark.parametrize("make", [Direct, lambda: Block(24, 2)])
@pytest.mark.parametrize("training", [False, True])
def test_an_exported_module_fuses_as_the_original(make, training):
    model, x = make(), randn(2, 9, 24)
    exported = torch.export.export(model, (x,)).module()
    with torch.set_grad_enabled(training):
        counts = [mylib.explain(m, x, options=ALWAYS).counts() for m in (model, exported)]
        got = torch.compile(exported, backend=Recorder(), options=ALWAYS)(x)
    assert counts[0] == counts[1]
    assert counts[0]["mylib::attention"] == 1
    torch.testing.assert_close(got, model(x))


@pytest.mark.parametrize("moved", ["inductor_settings", "pass_after_users", "compile_graph"])
def test_a_private_function_that_has_changed(monkeypatch, moved):
    def changed(*args):
        raise TypeError(f"{moved} has changed")

    monkeypatch.setattr(torch_private, moved, changed)
    args = layer_args()
    with pytest.warns(mylib.FallbackWarning, match="has changed") as caught:
        for function in (layer, lambda *xs: layer(*xs)):
            got, ran = run(compiled(function, {"mylib.select": "always"}), *args)
    assert sum(w.category is mylib.FallbackWarning for w in caught) == 1
    assert not ran
    torch.testing.assert_close(got, layer(*args))


def test_a_private_name_that_cannot_be_imported():
    code = """
        import torch, torch._inductor.compile_fx
        names = vars(torch._subclasses.functional_tensor)
        moved = names.pop("FunctionalTensor")
        model = torch.compile(torch.mm, backend="mylib", options={"mylib.select": "always"})
        names["FunctionalTensor"] = moved
        for x in (torch.randn(4, 4), torch.randn(5, 5)):
            torch.testing.assert_close(model(x, x), x @ x)
    """
    assert python(code).stderr.count("so plain Inductor compiles the model (ImportError") == 1
