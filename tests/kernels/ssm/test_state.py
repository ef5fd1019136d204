"""The recurrences against their definitions, one step at a time."""

import math

import pytest
import torch

import mylib
from tests.helpers import kernels_that_run, widened
from tests.kernels import matrix
from tests.kernels.checks import check
from tests.kernels.matrix import Spread

each_recurrence = pytest.mark.parametrize("name", ["state_space", "gated_delta"])
LENGTH = {"state_space": 1, "gated_delta": 2}
WHOLE = ("A", "D", "initial", "chunk")


def state_space(x, dt, A, B, C, D, initial, chunk):
    state, ys = initial, []
    B, C = (y.repeat_interleave(x.shape[2] // B.shape[2], 2) for y in (B, C))
    for t in range(x.shape[1]):
        written = torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], B[:, t])
        state = (dt[:, t] * A).exp()[..., None, None] * state + written
        ys.append(torch.einsum("bhpn,bhn->bhp", state, C[:, t]) + D[:, None] * x[:, t])
    return torch.stack(ys, 1), state


def gated_delta(query, key, value, log_decay, beta, initial, chunk):
    state, ys = initial, []
    for q, k, v, g, b in zip(*(x.unbind(2) for x in (query, key, value, log_decay, beta))):  # noqa: B905
        state = g.exp()[..., None, None] * state
        error = v - torch.einsum("bhn,bhnp->bhp", k, state)
        state = state + torch.einsum("bh,bhn,bhp->bhnp", b, k, error)
        ys.append(torch.einsum("bhn,bhnp->bhp", q, state))
    return torch.stack(ys, 2), state


def by_steps(name, arguments):
    return globals()[name](**widened(arguments))


def part(name, arguments, start, length):
    cut = {k: x.narrow(LENGTH[name], start, length) for k, x in arguments.items() if k not in WHOLE}
    return arguments | cut


@each_recurrence
@pytest.mark.parametrize("chunk", [1, 5, 64])
def test_the_reference_is_the_recurrence_at_any_chunk(name, chunk):
    arguments = widened(matrix.MAKERS[name]((2, 23), 7)) | {"chunk": chunk}
    torch.testing.assert_close(Spread(name).reference(**arguments), by_steps(name, arguments))


@each_recurrence
def test_lengths_around_a_chunk_and_sizes_of_the_state(name, target):
    sizes = [(47, 64, 128), (48, 1, 1), (49, 80, 33), (200, 20, 256)]
    for length, width, size in [(33, 20, 33)] if target == "interpreter" else sizes:
        check(name, matrix.MAKERS[name]((1, length), width, size))


@each_recurrence
def test_a_long_memory_gathers_no_error(name):
    arguments = matrix.MAKERS[name]((1, 3000), 16) | {"chunk": 256 if name == "state_space" else 64}
    for key in arguments.keys() & {"A", "log_decay"}:
        arguments[key] = arguments[key] / 1000
    check(name, arguments)


@each_recurrence
def test_a_sequence_may_be_cut_anywhere(name, target):
    arguments, op = matrix.MAKERS[name]((1, 37), 16), Spread(name)
    whole, last = op(**arguments)
    first, state = op(**part(name, arguments, 0, 36))
    second, state = op(**part(name, arguments, 36, 1) | {"initial": state})
    torch.testing.assert_close((torch.cat([first, second], LENGTH[name]), state), (whole, last))


@each_recurrence
def test_a_decay_to_nothing_starts_a_new_sequence(name, target):
    """The sums of logarithms are never subtracted, so a huge one costs no precision."""
    arguments = matrix.MAKERS[name]((1, 30), 16)
    if name == "state_space":
        arguments["dt"][:, 9], arguments["x"][:, 9] = 1e30, 0
    else:
        arguments["log_decay"][..., 9] = -1e30
    with kernels_that_run() as ran:
        got = Spread(name)(**arguments)
    assert ran
    torch.testing.assert_close(widened(got), by_steps(name, arguments), rtol=2e-5, atol=2e-5)


@pytest.mark.triton
@each_recurrence
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_is_never_lost(name, value, triton_target):
    """It may spread further within its chunk, but never to another sequence."""
    for key in (key for key in matrix.floats_in(matrix.make(name)) if key not in ("A", "D")):
        arguments = matrix.MAKERS[name]((2, 20), 8)
        arguments[key][0].view(-1)[arguments[key][0].numel() // 2] = value
        for got, exact in zip(Spread(name)(**arguments), by_steps(name, arguments), strict=True):
            finite = got.isfinite()
            assert finite[1].all()
            torch.testing.assert_close(got[finite].double(), exact[finite], rtol=1e-4, atol=1e-4)


def test_the_threads_keep_their_denormals():
    mylib.ops.state_space(**matrix.state_space((4, 200), 64))
    assert (torch.full((1 << 20,), 1e-30) * 1e-10).count_nonzero() == 1 << 20


@pytest.mark.triton
@each_recurrence
def test_a_state_too_large_for_triton_gets_the_reference(name, triton_target):
    arguments = matrix.MAKERS[name]((1, 3), 4, 257)
    with kernels_that_run() as ran:
        got = Spread(name)(**arguments)
    assert not ran
    torch.testing.assert_close(got, Spread(name).reference(**arguments), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dt": torch.ones(2, 5, 3)}, r"`dt` has the shape \[2, 5, 3\], not \[.*heads=4\]"),
        ({"A": torch.ones(4, 1)}, "`A` has the shape"),
        (dict.fromkeys("BC", torch.ones(2, 5, 3, 20)), "4 heads cannot share 3 groups"),
        ({"x": torch.ones(2, 5, 4, 8, dtype=torch.long)}, "`x` must hold floats"),
        ({"chunk": 0}, "at least 1"),
    ],
)
def test_mistakes_are_named(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mylib.ops.state_space(**matrix.state_space((2, 5), 8) | change)
