"""Random layers, repeated with one that differs, against eager. No op takes part."""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.utils.checkpoint import checkpoint

from mylib.compile_backend.split import repeats
from tests.compile_backend.split.against_eager import assert_eagers, dynamic, outcome

SIZE, DEPTH = 6, 5
SEEDS = range(int(os.environ.get("MYLIB_LAYER_SEEDS", "12")))


def frozen(function):
    def run(*args):
        with torch.no_grad():
            return function(*args)

    return run


# Each takes two earlier values, the layer's weight, its cache and its constant.
STEPS = [
    lambda a, b, w, cache, c: F.linear(a, w).tanh(),
    lambda a, b, w, cache, c: a * c + b,
    lambda a, b, w, cache, c: a.T,
    lambda a, b, w, cache, c: a[:, :1].expand_as(b),
    lambda a, b, w, cache, c: a.detach(),
    lambda a, b, w, cache, c: a.contiguous(),
    lambda a, b, w, cache, c: a.float(),
    lambda a, b, w, cache, c: torch.cat([a, b]).chunk(2)[1],
    lambda a, b, w, cache, c: (a + b).relu_(),
    lambda a, b, w, cache, c: a.add_(b.sin()),
    lambda a, b, w, cache, c: a.reshape(-1).view(SIZE, SIZE),
    lambda a, b, w, cache, c: a + cache.sum(0) / cache.shape[0],
    lambda a, b, w, cache, c: a + cache.add_(b.detach().mean(0)).mean(0),
    lambda a, b, w, cache, c: checkpoint(torch.mul, a.sin(), w, use_reentrant=False),
    frozen(lambda a, b, w, cache, c: a.cos()),
    frozen(lambda a, b, w, cache, c: a.T),
]


def program(rng):
    body = [(step, rng.random(), rng.random()) for step in rng.choices(STEPS, k=rng.randint(2, 6))]
    body.insert(rng.randrange(len(body)), (STEPS[0], 0.99, 0))
    body = [(step, int(a**0.3 * (n + 3)), int(b * (n + 3))) for n, (step, a, b) in enumerate(body)]
    constants = [rng.choice([0.5] * 7 + [0.25]) for _ in range(DEPTH)]
    before, kept = rng.choice(STEPS[1:9]), rng.randrange(2, len(body) + 3)
    keeps = rng.random() < 0.4

    def run(x, weights, caches):
        shared = before(x.sin(), x.cos(), None, None, 0.5)
        previous, x, results = x * 3, x * 2, []
        for weight, cache, constant in zip(weights, caches, constants, strict=True):
            values = [shared, previous, x]
            for step, a, b in body:
                values.append(step(values[a], values[b], weight, cache, constant))
            previous, x = x, values[-1]
            results += [values[kept]] if keeps else []
        return [x + F.linear(x, weights[0].sin()), *results]

    return run


@pytest.mark.parametrize("seed", SEEDS)
def test_against_eager(seed, monkeypatch):
    monkeypatch.setattr(repeats, "LEAST_SAVED_CALLS", 3)
    monkeypatch.setattr(repeats, "_LEAST_CALLS", 2)
    rng, trains = random.Random(seed), seed % 2 == 1

    def arguments():
        weights = [randn(SIZE, SIZE) / 3 for _ in range(DEPTH)]
        weights = [(w.T if rng.random() < 0.1 else w).requires_grad_() for w in weights]
        caches = dynamic([randn(rng.randint(2, 5), SIZE) for _ in range(DEPTH)])
        return randn(SIZE, SIZE).requires_grad_(), weights, caches

    for _ in range(50):  # eager refuses some writes
        function, calls = program(rng), [arguments(), arguments()]
        with contextlib.suppress(RuntimeError):
            for call in calls:
                outcome(function, call, trains)
            break
    assert_eagers(
        function,
        *calls,
        trains=trains,
        close=1e-3,
        options={"mylib.only": [], "mylib.strict": True},
    )
