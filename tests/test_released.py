"""Files that a release wrote. They are never made again: each later version must read them."""

import functools
import json
from pathlib import Path

import pytest
import torch

from mylib.tools.sharing import catalogue
from tests.helpers import kernels_that_run

RELEASES = sorted((Path(__file__).parent / "released").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def listed(release):
    return catalogue.Catalogue.model_validate_json((release / "catalogue.json").read_bytes())


@functools.cache
def program_of(release):
    return torch.export.load(release / "every_op.pt2")


def ops_called(release):
    targets = (node.target for node in program_of(release).graph.nodes)
    names = {target.name() for target in targets if isinstance(target, torch._ops.OpOverload)}
    return {name for name in names if name.startswith("mylib::")}


def test_every_released_op_is_in_a_program():
    called = set().union(*map(ops_called, RELEASES))
    assert called == {op.name for release in RELEASES for op in listed(release).ops}


@each_release
def test_the_exported_program_gives_its_values_with_the_kernels(release):
    inputs, expected = torch.load(release / "every_op_values.pt")
    with kernels_that_run() as ran:
        got = program_of(release).module()(*inputs)
    assert set(ran) == {name.partition(".")[0] for name in ops_called(release)}
    for ours, theirs in zip(got, expected, strict=True):  # which another processor computed
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())


@each_release
def test_the_verdicts_import_whole_and_export_equal(release, command, verdict_folder):
    def ordered(text):
        content = json.loads(text)
        return content | {"verdicts": sorted(content["verdicts"], key=lambda v: v["key"])}

    file = release / "verdicts.json"
    count = len(json.loads(file.read_text("utf-8"))["verdicts"])
    assert json.loads(command("verdicts", "import", file, "--json")[1])["added"] == count > 0
    assert ordered(command("verdicts", "export")[1]) == ordered(file.read_text("utf-8"))


@each_release
def test_every_op_keeps_its_parameters_and_kernels(release):
    current = {op.name: op for op in catalogue.current().ops}
    for old in listed(release).ops:
        assert_keeps(old, current[old.name])


def assert_keeps(old, new):
    def kernels(op):
        return {(k.role, k.name, k.device, dtype) for k in op.kernels for dtype in k.dtypes}

    assert (new.outputs, new.returns_tuple) == (old.outputs, old.returns_tuple)
    count = len(old.parameters)
    for was, now in zip(old.parameters, new.parameters[:count], strict=True):
        assert now.model_dump(exclude={"choices"}) == was.model_dump(exclude={"choices"})
        assert set(was.choices) <= set(now.choices)
        assert bool(was.choices) == bool(now.choices)
    assert not any(added.required for added in new.parameters[count:])
    assert kernels(old) <= kernels(new)
