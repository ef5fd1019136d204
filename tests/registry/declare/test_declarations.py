"""Bad declarations raise at once, and good ones behave like any torch op."""

import numpy as np
import pytest
import torch
from torch import Tensor, randn

import mylib
from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS, kernels_that_run


def scaled(x: Tensor, scale: float = 2.0) -> Tensor:
    return x.sin() * scale


def unannotated(x, y: Tensor) -> Tensor: ...
def no_return(x: Tensor): ...
def takes_a_list(x: Tensor, sizes: list[float]) -> Tensor: ...
def takes_anything(*xs: Tensor) -> Tensor: ...


def mutates(x: Tensor) -> Tensor:
    return x.view(-1).mul_(1).clone()


def mutates_data(x: Tensor) -> Tensor:
    x.data.add_(1)
    return x + 1


def draws(x: Tensor) -> Tensor:
    return x + torch.rand_like(x)


def miscounts(x: Tensor) -> Tensor:
    return x + 1, x + 2


def fails(x: Tensor) -> Tensor:
    return x.view(7)


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (unannotated, "`x` is not annotated. Annotate"),
        (no_return, "return annotation is missing"),
        (takes_a_list, "`sizes` is annotated as"),
        (takes_anything, "Name every parameter"),
        (mutates, "mutates its argument `x`. Use out-of-place"),
        (mutates_data, "mutates its argument `x`"),
        (draws, "random numbers"),
        (miscounts, "annotated to return 1"),
        (fails, "Pass `examples="),
    ],
)
def test_bad_reference(reference, words):
    with pytest.raises(mylib.DeclarationError, match=words):
        mylib.fused_op("demo::bad")(reference)
    assert not hasattr(torch.ops.demo, "bad")


@pytest.mark.parametrize("name", ["plain", "demo::a__b", "demo::a.b.c", "aten::sin", scaled])
def test_bad_name(name):
    with pytest.raises(mylib.DeclarationError, match="name"):
        mylib.fused_op(name)(scaled)


@pytest.mark.parametrize("kernel", [lambda x: x, lambda scale, x: x, lambda x, scale=3.0: x])
def test_wrong_signature(kernel):
    op = mylib.fused_op("demo::scaled")(scaled)
    for declare in (op.kernel("cpu"), op.fake, op.pattern):
        with pytest.raises(mylib.DeclarationError, match=r"the reference has \(x, scale=2.0\)"):
            declare(kernel)


@pytest.mark.parametrize("name", ["kernel", "cpp_kernel", "matcher"])
def test_a_decorator_that_lacks_its_arguments(name):
    decorator = getattr(mylib.fused_op("demo::scaled")(scaled), name)
    for arguments in ([scaled], []):
        with pytest.raises(mylib.DeclarationError, match=f"`{name}` needs arguments. Write"):
            decorator(*arguments)


@pytest.mark.parametrize("name", ["fake", "autocast", "pattern", "samples", "saves"])
def test_a_decorator_with_needless_parentheses(name):
    decorator = getattr(mylib.fused_op("demo::scaled")(scaled), name)
    for arguments in (["cpu"], []):
        with pytest.raises(mylib.DeclarationError, match=f"`@op.{name}`, without parentheses"):
            decorator(*arguments)


def test_an_op_cannot_take_the_name_of_a_backward():
    op = mylib.fused_op("demo::scaled")(scaled)
    op.backward(lambda grads, inputs, *_: grads[0] * inputs.scale)
    with pytest.raises(mylib.DeclarationError, match="another's backward"):
        mylib.fused_op("demo::scaled_backward")(scaled)


def test_bad_kernel_options():
    op = mylib.fused_op("demo::scaled")(scaled)
    with pytest.raises(mylib.DeclarationError, match="'gpu' is not a valid device"):
        op.kernel("gpu")(scaled)
    with pytest.raises(mylib.DeclarationError, match="Did you mean 'dtypes'"):
        op.kernel("cpu", dtype=[torch.float32])(scaled)


@pytest.mark.parametrize(
    "text",
    [
        "at::Tensor scaled(const at::Tensor& x) {}",
        "at::Tensor scaled(double s, at::Tensor x) {}",
        "",
        None,
    ],
)
def test_wrong_cpp_signature(tmp_path, text):
    if text is not None:
        (tmp_path / "k.cpp").write_text(text)
    words = "cannot read" if text is None else r"scaled\(const at::Tensor& x, double scale\)"
    with pytest.raises(mylib.DeclarationError, match=words):
        mylib.fused_op("demo::scaled")(scaled).cpp_kernel(tmp_path / "k.cpp")


def test_declaring_leaves_the_random_stream_alone():
    state = torch.get_rng_state()
    mylib.fused_op("demo::scaled", examples=lambda: [(randn(3),)])(scaled)
    assert torch.equal(state, torch.get_rng_state())


def test_direct_call_takes_the_first_kernel_that_supports_it():
    op = mylib.fused_op("demo::scaled")(scaled)
    op.kernel("cpu", name="matrices", supports=lambda x, scale: x.ndim == 2)(
        lambda x, scale: x * 0 + 1
    )
    op.kernel("cpu", name="floats", dtypes=[torch.float32])(lambda x, scale: x * 0 + scale)
    assert op(randn(2, 2)).eq(1).all()
    assert op(randn(2), scale=5).eq(5).all()
    x = randn(2).double()
    assert torch.equal(op(x), scaled(x))


def test_numpy_kernel_with_gradients():
    op = mylib.fused_op("demo::scaled")(scaled)
    op.kernel("cpu")(lambda x, scale: torch.from_numpy(np.sin(x.numpy(force=True)) * scale))
    x = randn(3, 4, dtype=torch.float64).T.requires_grad_()
    with kernels_that_run() as ran:
        assert op(x).is_contiguous()
    assert ran
    assert torch.autograd.gradcheck(op, (x,), check_forward_ad=True)
    torch.testing.assert_close(torch.func.grad(lambda x: op(x).sum())(x), 2 * x.cos())


def test_one_tensor_passed_twice():
    x = randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: mylib.ops.glu(x, x), (x,))
    assert torch.autograd.gradgradcheck(lambda x: mylib.ops.glu(x, x), (x,))


def test_autocast_and_subclasses_get_the_reference():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 2 if function is torch.nn.functional.linear else result

    x, w = randn(3, 4), randn(5, 4)
    got = mylib.ops.linear(x.as_subclass(Doubling), w)
    assert type(got) is Doubling
    assert torch.allclose(got, 2 * x @ w.T)
    with torch.autocast("cpu"):
        assert torch.equal(mylib.ops.linear(x, w), x @ w.T)


def test_bad_choice_in_a_direct_call():
    with pytest.raises(ValueError, match="`activation` must be one of"):
        mylib.ops.linear(randn(3, 4), randn(5, 4), activation="swish")


def test_declaring_again_replaces_the_op():
    old = mylib.fused_op("demo::scaled")(scaled)
    old.kernel("cpu")(lambda x, scale: x * 0)

    @mylib.fused_op("demo::scaled")
    def new(x: Tensor, y: Tensor) -> Tensor:
        return x.cos() * y

    new.kernel("cpu")(lambda x, y: x * 0 + 7)
    x, recorder = randn(5), Recorder()
    got = torch.compile(lambda x: (scaled(x), x.cos() * x), backend=recorder, options=ALWAYS)(x)
    assert torch.equal(got[0], scaled(x))
    assert got[1].eq(7).all()
    assert torch.equal(old(x), scaled(x))
