"""Finds the stored releases, and moves a release's folder between the repository and a place where it can run."""

import shutil
from pathlib import Path

FOLDER = Path(__file__).with_name("releases")
RELEASES = sorted(path.parent for path in FOLDER.glob("*/interface.json"))

PLACEHOLDER = "/RELEASE"  # stands for the release's folder in stored paths, which rollgrad writes as absolute ones
SAVED_STEP, LAST_STEP = 2, 4


def unpack(release, folder):
    return copy_replacing(release, folder, PLACEHOLDER, folder.as_posix())


def copy_replacing(source, target, old, new):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", "README.md", ".lock"))
    for file in (*target.rglob("*.yaml"), *target.rglob("*.json")):
        file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    return target
