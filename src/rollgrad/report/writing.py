"""From run folders to the report's file."""

import os
from collections.abc import Sequence
from pathlib import Path

from rollgrad.errors import UserError
from rollgrad.report.folders import find_runs, is_run
from rollgrad.report.page import render
from rollgrad.report.runs import read_run


def write_report(runs: Sequence[Path], out: Path | None = None) -> Path:
    """Writes one self-contained HTML page about these runs or sweeps, and returns its path.

    The default `out` is report.html: in the folder if one is given, else in the working directory.
    """
    given = [Path(runs)] if isinstance(runs, str | os.PathLike) else [Path(run) for run in runs]
    folders = find_runs(given)
    out = Path(out) if out is not None else (given[0] if len(given) == 1 else Path()) / "report.html"
    target = Path(os.path.realpath(out))
    try:
        _check(out, target)
        _replace(target, render([read_run(name, folder) for name, folder in folders.items()]))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None
    return out


def _check(out: Path, target: Path) -> None:
    if out.exists() and not out.is_file():
        what = f"a folder. Name a file, such as {out / 'report.html'}" if out.is_dir() else "no plain file. Name one"
        raise UserError(f"--out: {out} is {what}.")
    # By the ending, and for any run: this also holds for files that a newer version writes, or has yet to write.
    if target.suffix.lower() not in (".html", ".htm") and (run := next(filter(is_run, target.parents), None)):
        raise UserError(
            f"--out: {out} is in the run {run}, and could take the place of its data. Name a file that ends in .html."
        )
    if target.suffix.lower() not in (".html", ".htm") and target.exists() and target.stat().st_size:
        with target.open("rb") as file:
            if file.read(14).lower() != b"<!doctype html":
                raise UserError(f"--out: {out} holds something other than a page, which would be lost. Name another.")


def _replace(target: Path, page: str) -> None:
    """A browser that reloads meanwhile, or a full disk, finds the old page whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    aside = target.with_name(f".report-{os.getpid()}.partial")
    try:
        with aside.open("wb") as file:
            file.write(page.encode("utf-8", errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
        aside.replace(target)
    finally:
        aside.unlink(missing_ok=True)
