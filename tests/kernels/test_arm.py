"""Which path the builds take on AArch64, and a model through the plan. .ci/arm runs these."""

import copy
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from mylib.registry.host import machine
from tests.helpers import ALWAYS, assert_accurate, kernels_that_run
from tests.kernels.checks import check
from tests.kernels.matmul import test_formats
from tests.kernels.matrix import make
from tests.runtime.wrappers import only_plans

pytestmark = pytest.mark.skipif(
    "MYLIB_ARM_INSTRUCTIONS" not in os.environ, reason="it needs the processors of .ci/arm"
)
OPTIONAL = {"sdot", "smmla", "bfcvtn"}


def instructions_in(stem):
    """Of the build that this process has loaded."""
    maps = Path("/proc/self/maps").read_text()
    [library] = set(re.findall(rf"/\S+/builds/{stem}-\S+\.so", maps))
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", library], text=True)
    return set(re.findall(r":\t(\w+)", listing))


def test_the_builds_use_what_the_processor_has_and_no_more():
    """A build has one form of each tile, so the form that it holds is the one that ran."""
    expected = set(filter(None, os.environ["MYLIB_ARM_INSTRUCTIONS"].split(",")))
    assert machine.instruction_set() == "NEON"
    for rows in [(1,), (20,)]:
        check("linear", make("linear", rows, 64, torch.bfloat16))
        test_formats.check(*test_formats.make("groups of q8_0", *rows, 16, 64))
    tiles, rows = instructions_in("linear"), instructions_in("gguf")
    assert tiles & OPTIONAL == (expected - {"sdot"} if "smmla" in expected else expected)
    assert {"fmla", "fcvtl", "fcvtn"} <= tiles
    assert ("sdot" in rows) == ("sdot" in expected)
    assert ("sadalp" in tiles) == ("sdot" not in expected)


@pytest.mark.parametrize("name", [x for x in test_formats.WEIGHTS if "int4" not in x])
def test_every_format_at_sizes_that_suit_an_emulator(name):
    x, weight, format = test_formats.make(name, 13, 37, 70)
    for rows in (1, 2, 3, 5, 9, 13):
        test_formats.check(x[:rows], weight, format)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(32), nn.Linear(32, 96)
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x.sin() + self.down(F.gelu(self.up(x)))


@torch.no_grad()
def test_a_model_runs_as_one_plan(monkeypatch, seven_threads):
    model, x = nn.Sequential(Block(), Block()).eval(), randn(2, 70, 32)
    compiled = torch.compile(model, backend="mylib", options=ALWAYS)
    compiled(x)
    with only_plans(monkeypatch) as plans, kernels_that_run() as ran:
        got = compiled(x)
    assert len(plans) == 1
    assert {"mylib::attention", "mylib::linear"} <= set(ran)
    assert_accurate(got, model(x), copy.deepcopy(model).double()(x.double()))
