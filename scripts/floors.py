"""Prints pip constraints that hold each dependency in pyproject.toml at the oldest version that it admits."""

import re
import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if floor := re.match(r"([\w.-]+)[^;]*?>=\s*([\w.]+)", requirement):
        print(f"{floor[1]}=={floor[2]}")
