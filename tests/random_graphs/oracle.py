"""What a program gives in eager, and where another run of it differs by more than rounding."""

import contextlib
import functools
import itertools
import warnings
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import tests.random_graphs.custom_ops  # noqa: F401  (programs call them)
from mylib.numerics.measures import same
from tests.helpers import noise_like
from tests.random_graphs.rounding import RandomRounding

# A result that cancels is as noisy as its terms, which are near 1 here. So an error has to exceed
# this share of the element's size or of 1, which for float32 is still below float16's step.
GROSS = {torch.float32: 2e-5, torch.bfloat16: 4e-2}
UNDERFLOW = 1e-30  # kernels may flush what is smaller
DRAWS = 8
ROUNDINGS = 48

_files = itertools.count()


class Refused(Exception):
    """Eager raises an error, or gives no finite output."""


def load(source):
    """The program's globals. Each gets a file name of its own, by which Dynamo remembers sizes."""
    script = {"__name__": "program"}
    exec(compile(source, f"<program {next(_files)}>", "exec"), script)
    return script


def results_of(script, forward, call, draw):
    """The outputs, the gradients and the inputs that changed, by name."""
    before = {}

    def watched(*args):
        before.update({id(x): x.detach().clone() for x in args if torch.is_tensor(x)})
        return forward(*args)

    torch.default_generator.manual_seed(draw)
    inputs, outputs = script["call"](watched, **script["CALLS"][call])
    results = {f"output {index}": y for index, y in enumerate(outputs)}
    leaves = {f"gradient of {name}": x for name, x in inputs.items() if x.requires_grad}
    if leaves and (live := [y for y in outputs if y.grad_fn is not None and y.requires_grad]):
        gradients = torch.autograd.grad(
            live, list(leaves.values()), noise_like(live), materialize_grads=True
        )
        results |= zip(leaves, gradients, strict=True)
    results |= {f"input {name}": x for name, x in inputs.items() if not _equal(x, before[id(x)])}
    return {name: x.detach() for name, x in results.items()}


def eager_results(script, draw=0):
    try:
        with warnings.catch_warnings(), _cond_as_if():
            warnings.simplefilter("error")  # such as that a write is deprecated
            calls = range(len(script["CALLS"]))
            results = [results_of(script, script["forward"], call, draw) for call in calls]
    except Exception as problem:
        raise Refused from problem
    outputs = [x for result in results for name, x in result.items() if name.startswith("output")]
    if any(x.numel() and not x.float().isfinite().any() for x in outputs):
        raise Refused
    return results


def _cond_as_if():
    """Eager's own `cond` goes through Dynamo."""
    return mock.patch("torch.cond", lambda test, one, other, args: (one if test else other)(*args))


class Oracle:
    """Eager in the program's own dtypes. float64 would fall on the other side of many a tie."""

    def __init__(self, source):
        self.source = source
        self.script = load(source)
        # In inference mode, a dispatch mode would see `linear` and its like whole.
        self._rounded_script = load(source.replace("inference_mode", "no_grad"))
        self._rounded = functools.cache(self._with_random_rounding)
        self._gross = GROSS[torch.bfloat16 if "autocast" in source else self.script["DTYPE"]]
        self.draws = {}
        """Eager's results for each call. A draw that it refuses is left out."""
        for draw in range(DRAWS):
            with contextlib.suppress(Refused):
                self.draws[draw] = eager_results(self.script, draw)
        if not self.draws:
            raise Refused

    def differences(self, run):
        """For each result that is wrong on any draw, its kind and name, and a description."""
        found = set()
        for draw, calls in self.draws.items():
            for call, eager in enumerate(calls):
                got = run(call, draw)
                for name in (x for x in eager | got if x not in found):
                    for kind, words in self._differences(got, eager, name, call, draw):
                        found.add(name)
                        yield (kind, name), f"{name} in call {call}, draw {draw}: {words}"

    def _differences(self, all_got, all_eager, name, call, draw):
        got, eager = all_got.get(name), all_eager.get(name)
        kind = name.split()[0].replace("output", "value")
        if got is None or eager is None:
            verb = "changes" if kind == "input" else "gives"
            yield kind, f"only eager {verb} it" if got is None else f"eager never {verb} it"
        elif got.dtype != eager.dtype:
            yield "dtype", f"{got.dtype}, where eager gives {eager.dtype}"
        elif got.shape != eager.shape:
            yield kind, f"shape {list(got.shape)}, where eager gives {list(eager.shape)}"
        else:
            if kind == "value" and not self._has_right_strides(got, eager, name, call):
                yield "strides", f"strides {got.stride()}, where eager gives {eager.stride()}"
            # How far a NaN spreads backwards depends on which products with zero are skipped.
            if kind == "gradient" and not all(map(_is_finite, all_eager.values())):
                return
            if not _equal(got, eager):
                runs = (self._rounded(call, draw, seed) for seed in range(ROUNDINGS))
                others = (run[name] for run in runs if name in run)
                gross = self._gross if eager.is_floating_point() else 0
                got, eager = got.double(), eager.double()
                if (place := _wrong_place(got, eager, others, gross)) is not None:
                    ours, theirs = (f"{x[tuple(place)].item():.8g}" for x in (got, eager))
                    yield kind, f"{ours} at {place}, where eager gives {theirs}"

    def _has_right_strides(self, got, eager, name, call):
        """Some of torch's fake kernels give other strides than the real ones. A graph has those."""
        if _strides(got) == _strides(eager):
            return True
        script = self.script
        with contextlib.suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True):
            _, traced = script["call"](script["forward"], **script["CALLS"][call])
            return _strides(got) == _strides(traced[int(name.split()[1])])
        return False

    def _with_random_rounding(self, call, draw, seed):
        script = self._rounded_script
        with _cond_as_if(), RandomRounding(seed) as mode:
            return results_of(script, mode.from_the_call_of(script["forward"]), call, draw)


def _wrong_place(got, eager, others, gross):
    """The index of the worst element that none of the `others` excuses, or None.

    An element may be off by twice as much as rounding moves it, plus a slack. One that has lost its
    sign, or is no longer zero, gets no slack.
    """
    error, spread = _distance(got, eager), torch.zeros_like(eager)
    slack = gross * eager.nan_to_num(0, 0, 0).abs().clamp(min=1)
    has_other_sign = (got.sign() != eager.sign()) & (error > UNDERFLOW)
    while (wrong := error > 2 * spread + slack * ~has_other_sign).any():
        if (other := next(others, None)) is None:
            worst = torch.where(wrong, error, 0).argmax()
            return [int(i) for i in torch.unravel_index(worst, error.shape)] if error.ndim else []
        spread = spread.maximum(_distance(other.double(), eager))
    return None


def _distance(a, b):
    """Infinite from a NaN or an infinity to anything else."""
    return torch.where(same(a, b), 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def _equal(a, b):
    return a.shape == b.shape and bool(same(a, b).all())


def _is_finite(x):
    return bool(x.float().isfinite().all())


def _strides(x):
    """Those that lead to an element."""
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()]
