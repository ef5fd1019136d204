"""The backend with the real Inductor behind it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, randn
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.utils.checkpoint import checkpoint

import mylib
from mylib.compile_backend import compilation
from mylib.tools.models.demo import Block
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run, python, widened


def layer(x, w, b):
    return F.gelu(F.linear(x, w, b))


def layer_args(rows=9):
    return randn(2, rows, 24), randn(24, 24) / 5, randn(24)


def compiled(function, options=ALWAYS, **keywords):
    return torch.compile(function, backend="mylib", options=options, **keywords)


def run(function, *args):
    function(*args)
    with kernels_that_run() as ran:
        result = function(*args)
    return result, ran


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mylib.selec": "auto"}, "Did you mean 'mylib.select'"),
        ({"mylib.select": "fast"}, "'auto', 'rules' or 'always'"),
        ({"mylib.disable": ["atention"]}, "Did you mean 'attention'"),
        ({"mylib.only": "linear"}, "list of op names"),
        ({"max_autotun": True}, "Unexpected optimization option"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(Exception, match=words):
        compiled(layer, options)(*layer_args())


@pytest.mark.core
def test_dynamic_shapes_compile_once():
    block = Block(32, 2).eval()
    model = compiled(block, dynamic=True, fullgraph=True)
    counters.clear()
    for length in (5, 9, 70):
        x = randn(3, length, 32)
        with torch.no_grad():
            got, ran = run(model, x)
            torch.testing.assert_close(got, block(x))
        assert (ran.count("mylib::attention"), ran.count("mylib::linear")) == (1, 4)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.core
@pytest.mark.parametrize("checkpointed", [False, True])
def test_training(checkpointed):
    def model(x, w, b):
        h = checkpoint(layer, x, w, b, use_reentrant=False) if checkpointed else layer(x, w, b)
        return h.flip(1).cumsum(1).flip(1)

    def step(function, upstream, *args):
        leaves = [x.detach().requires_grad_() for x in args]
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, upstream)

    args = randn(2, 9, 24), *layer_args()
    got, ran = run(step, compiled(model), *args)
    assert_accurate(got, step(model, *args), step(model, *widened(args)))
    assert ran.count("mylib::linear") == 3 + checkpointed
    assert {"mylib::reverse_cumsum", "mylib::reverse_cumsum_backward"} <= set(ran)


def test_weights_are_never_stale():
    module, x = torch.nn.Linear(24, 24), randn(9, 24)
    model = compiled(module)
    with torch.no_grad():
        for change in (
            lambda: module.weight.data.mul_(2),
            lambda: module.load_state_dict(torch.nn.Linear(24, 24).state_dict()),
        ):
            model(x)
            change()
            got, ran = run(model, x)
            torch.testing.assert_close(got, module(x))
            assert ran == ["mylib::linear"]


@pytest.mark.core
def test_options_choose_ops_and_inductor_is_untouched():
    args, before = layer_args(), inductor_config.get_config_copy()
    assert run(compiled(layer), *args)[1] == ["mylib::linear"]
    assert run(compiled(layer, ALWAYS | {"mylib.disable": ["linear"]}), *args)[1] == []
    assert run(compiled(layer, ALWAYS | {"mylib.only": ["mylib::rope"]}), *args)[1] == []
    assert run(torch.compile(layer), *args)[1] == []
    assert inductor_config.get_config_copy() == before


@pytest.mark.core
def test_users_pass_runs_first():
    seen = []
    options = ALWAYS | {"joint_custom_pre_pass": lambda graph: seen.append(str(graph))}
    assert run(compiled(layer, options), *layer_args())[1] == ["mylib::linear"]
    assert "addmm" in seen[0]


@pytest.mark.parametrize(
    ("context", "options"),
    [
        (torch.inference_mode, {}),
        (lambda: inductor_config.patch(freezing=True), {}),
        (contextlib.nullcontext, {"mylib.mode": "max-autotune"}),
        (contextlib.nullcontext, {"mylib.mode": "reduce-overhead"}),
        (contextlib.nullcontext, {"mylib.mode": "max-autotune-no-cudagraphs"}),
        (contextlib.nullcontext, {"cpp_wrapper": True}),
        (lambda: torch.autocast("cpu"), {}),
    ],
)
def test_beside_other_settings(context, options):
    args = layer_args()
    with torch.no_grad(), context():
        got, ran = run(compiled(layer, ALWAYS | options), *args)
        assert_accurate(got, layer(*args), layer(*widened(args)))
    assert ran == ["mylib::linear"]


@pytest.mark.core
@pytest.mark.parametrize("training", [False, True])
def test_failure_warns_once_and_is_not_cached(monkeypatch, training):
    def broken(*args):
        raise KeyError("planted")

    def step():
        torch.compiler.reset()
        out = compiled(layer, {"mylib.select": "always"})(*args)
        return out, *(torch.autograd.grad(out.sum(), args) if training else ())

    args = [x.requires_grad_(training) for x in layer_args(11)]
    with monkeypatch.context() as patch, torch._inductor.utils.fresh_cache():
        patch.setattr(compilation, "fuse", broken)
        with pytest.warns(mylib.FallbackWarning, match="planted") as caught:
            fallback = step()
        assert sum(w.category is mylib.FallbackWarning for w in caught) == 1
        with pytest.raises(Exception, match="planted"):
            compiled(layer)(*args)
        patch.undo()
        with kernels_that_run() as ran:
            torch.testing.assert_close(step(), fallback)
    assert "mylib::linear" in ran


@pytest.mark.core
def test_later_compiles_see_a_changed_op():
    @mylib.fused_op("demo::wave")
    def wave(x: Tensor) -> Tensor:
        return x.sin().cos()

    def model(x):
        return x.sin().cos()

    x = randn(5)
    torch.testing.assert_close(compiled(model)(x), model(x))
    wave.kernel("cpu")(lambda x: torch.full_like(x, 3))
    assert compiled(model)(x).eq(3).all()
    wave.kernel("cpu", supports=lambda x: False)(lambda x: x)
    torch.testing.assert_close(compiled(model)(x), model(x))


def test_caches_never_serve_an_old_backward_or_fake():
    @mylib.fused_op("demo::wave")
    def wave(x: Tensor) -> Tensor:
        return x.sin().cos()

    wave.kernel("cpu")(wave.reference)
    x = randn(3, 5, requires_grad=True)
    model = compiled(lambda x: x.sin().cos())
    for factor in (2, 3, 2):
        wave.backward(lambda grads, *_, factor=factor: grads[0] * factor)
        assert torch.autograd.grad(model(x).sum(), x)[0].eq(factor).all()
    wave.kernel("cpu")(lambda x: wave.reference(x).T.contiguous().T)
    wave.fake(lambda x: x.new_empty(x.shape[::-1]).T)
    torch.testing.assert_close(model(x), wave.reference(x))


def test_cache_hits_in_a_new_process_until_the_op_changes():
    """The first run needs no `import mylib` either: the entry point loads it."""
    code = """
        import os, torch
        from torch._dynamo.utils import counters
        function = lambda x, w: (x @ w.T).sin().cos()
        model = torch.compile(function, backend="mylib", options={"mylib.select": "always"})
        import mylib
        INNER = getattr(torch, os.environ["INNER"])

        @mylib.fused_op("demo::wave")
        def wave(x: torch.Tensor) -> torch.Tensor:
            return INNER(x).cos()

        wave.kernel("cpu")(lambda x: torch.full_like(x, 3))
        marked = model(torch.randn(4, 8), torch.randn(5, 8)).eq(3).all().item()
        print(marked, counters["aot_autograd"]["autograd_cache_hit"])
    """
    assert python(code, INNER="sin").stdout.split()[0] == "True"
    assert python(code, INNER="sin").stdout.split() == ["True", "1"]
    assert python(code, INNER="tan").stdout.split()[0] == "False"
