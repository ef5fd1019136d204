"""Files that a release wrote. They are never made again: each later version must read them."""

import json
from pathlib import Path

import pytest
import torch

from mylib.tools.sharing import catalogue
from tests.helpers import kernels_that_run

RELEASED = Path(__file__).parent / "released"
CATALOGUE = json.loads((RELEASED / "catalogue.json").read_text("utf-8"))


def test_the_exported_program_gives_its_values_with_the_kernels():
    inputs, expected = torch.load(RELEASED / "every_op_values.pt")
    program = torch.export.load(RELEASED / "every_op.pt2").module()
    with kernels_that_run() as ran:
        got = program(*inputs)
    assert set(ran) == {op["name"] for op in CATALOGUE["ops"]}
    for ours, theirs in zip(got, expected, strict=True):  # which another processor computed
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())


def test_the_verdicts_import_whole_and_export_equal(command, verdict_folder):
    def ordered(text):
        content = json.loads(text)
        return content | {"verdicts": sorted(content["verdicts"], key=lambda v: v["key"])}

    file = RELEASED / "verdicts.json"
    assert json.loads(command("verdicts", "import", file, "--json")[1])["added"] == 3
    assert ordered(command("verdicts", "export")[1]) == ordered(file.read_text("utf-8"))


@pytest.mark.parametrize("name", [op["name"] for op in CATALOGUE["ops"]])
def test_every_op_keeps_its_parameters_and_kernels(name):
    def named(listing):
        return {op.name: op for op in listing.ops}[name]

    def kernels(op):
        return {(k.role, k.name, k.device, dtype) for k in op.kernels for dtype in k.dtypes}

    old, new = named(catalogue.Catalogue.model_validate(CATALOGUE)), named(catalogue.current())
    assert (new.outputs, new.returns_tuple) == (old.outputs, old.returns_tuple)
    count = len(old.parameters)
    for was, now in zip(old.parameters, new.parameters[:count], strict=True):
        assert now.model_dump(exclude={"choices"}) == was.model_dump(exclude={"choices"})
        assert set(was.choices) <= set(now.choices)
        assert bool(was.choices) == bool(now.choices)
    assert not any(added.required for added in new.parameters[count:])
    assert kernels(old) <= kernels(new)
