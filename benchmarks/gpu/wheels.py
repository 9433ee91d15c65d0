"""Brings packages to a machine with no network, as wheels that are unpacked outside its own installation."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

FOLDER = ".wheels"
# The modules that an image with torch, transformers and peft tends to lack, and the distributions that each needs.
CARRIED = {
    "pydantic": ("pydantic", "pydantic_core", "annotated-types", "typing-inspection", "typing_extensions"),
    "liger_kernel": ("liger-kernel",),
    "bitsandbytes": ("bitsandbytes",),
}
REQUIRED = ("torch", "transformers", "peft", "pydantic", "typer", "rich", "psutil")
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29)))
_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def collect(root: Path, python_version: str) -> None:
    names = [name for names in CARRIED.values() for name in names]
    target = [f"--python-version={python_version}", *(f"--platform={platform}" for platform in _PLATFORMS)]
    options = ["--no-deps", "--only-binary=:all:", f"--constraint={root / 'constraints.txt'}", *target]
    if subprocess.run([*_PIP, "download", *options, f"--dest={root / FOLDER}", *names]).returncode:
        sys.exit("pip could not download the wheels.")
    print(f"{root / FOLDER} holds {sum(file.stat().st_size for file in (root / FOLDER).iterdir()) / 2**20:.0f} MB.")


def install_missing(root: Path, site: Path) -> None:
    """Installs into `site` the carried packages that this Python lacks. It exits if a required one is still missing."""
    options = ["--no-index", "--no-deps", "--no-compile", f"--find-links={root / FOLDER}", f"--target={site}"]
    for module, names in CARRIED.items():
        if (root / FOLDER).is_dir() and not find_spec(module):
            # One call for each, so that a wheel that was left behind costs only the stages that need it.
            done = subprocess.run([*_PIP, "install", *options, *names], capture_output=True, text=True)
            print(f"{module} is not installed: {done.stderr.strip()}" if done.returncode else f"Unpacked {module}.")
    if missing := [module for module in REQUIRED if not find_spec(module) and not (site / module).exists()]:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        cure = f"Run --collect-wheels {version} on a machine with a network, and bring {FOLDER}/ here."
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. {cure if missing[0] in CARRIED else 'Install them.'}")
