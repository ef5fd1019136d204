"""What installing mylib asks for."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement

tomllib = pytest.importorskip("tomllib")
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
REQUIRED = {r.name: r.specifier for r in map(Requirement, PROJECT["dependencies"])}


def test_torch_chooses_its_own_triton():
    """Its builds for ROCm and XPU have another package of that name's files."""
    assert "triton" not in REQUIRED


def test_each_dependency_has_a_lowest_version_for_ci_to_install():
    assert [name for name, versions in REQUIRED.items() if "0" in versions] == []
    assert "0.17.5" not in REQUIRED["typer"]  # with a new click, it passes on a missing argument
