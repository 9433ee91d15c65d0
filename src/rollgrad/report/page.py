"""Renders the report as one HTML page, and writes it."""

import base64
import hashlib
import json
import os
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from rollgrad.errors import UserError
from rollgrad.monitoring.diagnostics import WINDOW, comparison_caveats
from rollgrad.monitoring.diagnostics.trend import windows
from rollgrad.report.captions import passing
from rollgrad.report.charts import sections
from rollgrad.report.differences import Differences, find_differences
from rollgrad.report.runs import Experiment, Run, differing_keys, find_experiments, find_runs, is_run, read_run
from rollgrad.report.samples import choose_samples
from rollgrad.report.summary import changes, progress, seconds_by_part, summarize_diagnostics
from rollgrad.storage.atomic import replacing

_SAMPLE_BYTES = 5_000_000  # for all the runs together


def write_report(runs: Sequence[Path], out: Path | None = None, baseline: str | Path | None = None) -> Path:
    """Writes one self-contained HTML page about these runs or sweeps, and returns its path.

    The default `out` is report.html: in the folder if one is given, else in the working directory. `baseline` is
    what the others are compared with: a run's folder, or a label on the page. By default it is a sweep's own, or else
    the first.
    """
    given = [Path(runs)] if isinstance(runs, str | os.PathLike) else [Path(run) for run in runs]
    folders = find_runs(given)
    out = Path(out) if out is not None else (given[0] if len(given) == 1 else Path()) / "report.html"
    target = Path(os.path.realpath(out))
    try:
        _check_out(out, target)
        read = [read_run(name, folder) for name, folder in folders.items()]
        experiments = find_experiments(read)
        page = _render(read, experiments, find_differences(experiments, given, baseline))
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, concurrent=True) as file:
            file.write_bytes(page.encode("utf-8", errors="backslashreplace"))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None
    return out


def _check_out(out: Path, target: Path) -> None:
    if out.exists() and not out.is_file():
        what = f"a folder. Name a file, such as {out / 'report.html'}" if out.is_dir() else "no plain file. Name one"
        raise UserError(f"--out: {out} is {what}.")
    # Checked by suffix, so that it also protects files that a newer version writes, or has yet to write.
    if target.suffix.lower() not in (".html", ".htm") and (run := next(filter(is_run, target.parents), None)):
        raise UserError(
            f"--out: {out} is in the run {run}, and could take the place of its data. Name a file that ends in .html."
        )
    if target.suffix.lower() not in (".html", ".htm") and target.exists() and target.stat().st_size:
        with target.open("rb") as file:
            if file.read(14).lower() != b"<!doctype html":
                raise UserError(f"--out: {out} holds something other than a page, which would be lost. Name another.")


def _render(runs: Sequence[Run], experiments: Sequence[Experiment], differences: Differences) -> str:
    shown, seconds, columns = sections(experiments), seconds_by_part(experiments), changes(experiments)
    samples = [
        {"run": run.name, "steps": steps}
        for run in runs
        if (steps := choose_samples(run.folder, _SAMPLE_BYTES // len(runs)))
    ]
    data = {
        "experiments": [experiment.label for experiment in experiments],
        "seeds": len(experiments) < len(runs),
        "charts": [section.charts for section in shown],
        "seconds": list(seconds.items()),
        "samples": samples,
    }
    differing = differing_keys([experiment.settings for experiment in experiments])
    known = [run.settings for run in runs if run.settings]
    shared = {key: x for key, x in known[0].items() if all(each.get(key) == x for each in known)} if known else {}
    plotly = files("plotly").joinpath("package_data", "plotly.min.js").read_text("utf-8")
    scripts = [plotly, _asset("zoom.js"), _asset("charts.js"), _asset("samples.js")]
    return _template().render(
        runs=runs,
        experiments=experiments,
        diagnostics=summarize_diagnostics(runs),
        changes=columns,
        held_out_columns=sum(name.startswith("pass@") for name in columns),
        progress=progress,
        differences=differences,
        differing=differing,
        shared=shared,
        sections=shown,
        windows=sorted({windows(len(run.metrics)) for run in runs if len(run.metrics) > 1}),
        trend_steps=WINDOW,
        passing=passing(runs),
        incomparable=[*comparison_caveats([run.config for run in runs if run.settings])],
        timed=seconds,
        sampled=[each["run"] for each in samples],
        data=_script_safe_json(data),
        style=_asset("page.css"),
        scripts=scripts,
        script_hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_asset("page.html"))


def _asset(name: str) -> str:
    return files("rollgrad.report").joinpath("assets", name).read_text("utf-8")


def _script_safe_json(data: Any) -> str:
    """Without `<`, no text can end the script element that holds it."""
    return json.dumps(data, default=vars, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
