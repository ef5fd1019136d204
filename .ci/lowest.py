"""Prints each dependency of a user's install, pinned to the lowest version that we declare."""

import sys
from pathlib import Path

import tomllib

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
for requirement in [*project["dependencies"], *project["optional-dependencies"]["serve"]]:
    if ">=" not in requirement:
        sys.exit(f"{requirement} declares no lowest version")
    print(requirement.replace(">=", "=="))
