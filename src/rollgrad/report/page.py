"""Puts the runs' findings, charts and samples, and the code that shows them, into one HTML page."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from rollgrad.report import overview
from rollgrad.report.charts import sections
from rollgrad.report.curves import steps_per_point
from rollgrad.report.diagnostics import verdicts
from rollgrad.report.experiments import group_by_seed
from rollgrad.report.runs import Run
from rollgrad.report.samples import choose_samples
from rollgrad.report.settings import differing_keys
from rollgrad.report.timing import seconds_by_part

_SAMPLE_BYTES = 5_000_000  # for all the runs together


def render(runs: Sequence[Run]) -> str:
    experiments = group_by_seed(runs)
    shown, seconds = sections(experiments), seconds_by_part(experiments)
    samples = [
        {"run": run.name, "steps": steps}
        for run in runs
        if (steps := choose_samples(run.folder, _SAMPLE_BYTES // len(runs)))
    ]
    data = {
        "experiments": [experiment.label for experiment in experiments],
        "charts": [section.charts for section in shown],
        "seconds": list(seconds.items()),
        "samples": samples,
    }
    differing = differing_keys([experiment.settings for experiment in experiments])
    known = [run.settings for run in runs if run.settings]
    shared = {key: x for key, x in known[0].items() if all(each.get(key) == x for each in known)} if known else {}
    plotly = files("plotly").joinpath("package_data", "plotly.min.js").read_text("utf-8")
    scripts = [plotly, _asset("charts.js"), _asset("samples.js")]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_asset("page.html")).render(
        runs=runs,
        experiments=experiments,
        verdicts=verdicts(runs),
        changes=overview.changes(experiments),
        progress=overview.progress,
        differing=differing,
        shared=shared,
        sections=shown,
        steps_per_point=steps_per_point(max(len(run.metrics) for run in runs)),
        timed=bool(seconds),
        sampled=[each["run"] for each in samples],
        data=_script_safe_json(data),
        style=_asset("page.css"),
        scripts=scripts,
        script_hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _asset(name: str) -> str:
    return files("rollgrad.report").joinpath("assets", name).read_text("utf-8")


def _script_safe_json(data: Any) -> str:
    """Without `<`, no text can end the script element that holds it."""
    return json.dumps(data, default=vars, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
