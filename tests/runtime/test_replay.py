"""Which pairs of calls prove that a third would be the same."""

import pytest
import torch

from mylib.runtime.replay import Observed, PlanCall, Trace, replay_of
from tests.runtime.wrappers import planned

WEIGHT = torch.ones(3)


def holds():
    return True


def observed(plan, weight=WEIGHT, count=1000, frames=1, outputs=1, copies=False):
    x = torch.randn(3)
    inputs = x.clone() if copies else x, weight, int(str(count))
    results = plan.run(inputs)
    trace = Trace([PlanCall(plan, inputs, results * outputs)] * frames, [holds] * frames)
    return Observed(trace, {"x": x}, results[0])


@pytest.fixture
def plan():
    return planned("x, w, n", "return (aten.add.Tensor(x, w, alpha=n),)")[0]


def test_a_replay_takes_new_tensors(plan):
    replay = replay_of(observed(plan), observed(plan))
    for x in torch.zeros(3), torch.arange(3.0), torch.ones(3):
        replay.given["x"].copy_(x)
        assert torch.equal(replay(), x + 1000)


def test_a_plan_that_cannot_be_recorded_is_run():
    body = "y = aten.repeat.default(x, [3000000])\nreturn (y,)"
    plan = planned("x, w, n", body)[0]
    replay = replay_of(observed(plan), observed(plan))
    assert plan.record((torch.ones(3), WEIGHT, 1))[1] is None
    for value in range(3):
        replay.given["x"].fill_(value)
        assert replay()[-1] == value


@pytest.mark.parametrize(
    "change",
    [{"weight": WEIGHT.clone()}, {"count": 1001}, {"frames": 2}, {"outputs": 2}, {"copies": True}],
)
def test_calls_that_differ_are_not_replayed(plan, change):
    assert replay_of(observed(plan), observed(plan, **change)) is None


def test_a_result_that_python_computed_is_not_replayed(plan):
    later = observed(plan)
    assert replay_of(observed(plan), later._replace(result=later.result + 1)) is None
