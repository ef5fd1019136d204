"""Every test of values rests on this rule, so its bound is pinned here in numbers."""

import math

import pytest
import torch

from tests.helpers import assert_accurate

ULP = 2.0**-23
INF, NAN = math.inf, math.nan


def judge(got, eager, exact, dtype=torch.float32):
    """Each list is one result."""
    assert_accurate(
        [torch.tensor(y).to(dtype) for y in got],
        [torch.tensor(y).to(dtype) for y in eager],
        [torch.tensor(y, dtype=torch.float64) for y in exact],
    )


def test_the_bound_is_twice_eagers_error_plus_2_ulp():
    eager, exact = [[1 + 4 * ULP, 0.0]], [[1.0, 0.0]]
    judge([[1.0, 10 * ULP]], eager, exact)
    with pytest.raises(AssertionError, match=r"at \[1\]"):
        judge([[1.0, 10.01 * ULP]], eager, exact)


@pytest.mark.parametrize(
    ("got", "eager", "exact"),
    [(NAN, 1.0, 1.0), (NAN, NAN, 1.0), (INF, 1.0, 1.0), (1.0, 1.0, INF), (-INF, INF, INF)],
)
def test_a_value_that_is_not_finite_must_be_float64s(got, eager, exact):
    judge([[exact]], [[eager]], [[exact]])
    with pytest.raises(AssertionError):
        judge([[got]], [[eager]], [[exact]])


def test_eagers_overflow_excuses_that_place_alone():
    eager, exact = [[1e5, 1.0]], [[1e5, 1.0]]
    judge([[INF, 1.0]], eager, exact, torch.float16)
    with pytest.raises(AssertionError):
        judge([[INF, 1000.0]], eager, exact, torch.float16)


def test_zeros_are_not_judged_at_the_size_of_another_result():
    with pytest.raises(AssertionError):
        judge([[1.0], [1e-9]], [[1.0], [0.0]], [[1.0], [0.0]])


def test_float8():
    judge([[1.125]], [[1.0]], [[1.0]], torch.float8_e4m3fn)
    with pytest.raises(AssertionError):
        judge([[1.5]], [[1.0]], [[1.0]], torch.float8_e4m3fn)
