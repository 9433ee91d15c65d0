"""The commands. They import torch and transformers only once the configuration has been checked."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

import rollgrad
from rollgrad.cli.failures import explained
from rollgrad.config import Config, override_layer
from rollgrad.errors import printable
from rollgrad.recipes import RECIPES, configure
from rollgrad.run.checks import check_for_evaluation, check_for_training

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Source = Annotated[str, typer.Argument(metavar="CONFIG", help=f"A YAML file, or a recipe: {', '.join(RECIPES)}.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Dotted keys with YAML values: update.lr=1e-5.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"rollgrad {rollgrad.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Reinforcement learning for language models. Try: rollgrad train quickstart"""


@app.command()
def train(config: Source, overrides: Overrides = None) -> None:
    """Train a model, or resume the run in `out`."""
    with explained():
        resolved = _configure(config, overrides)
        check_for_training(resolved)
        from rollgrad.run.loop import run

        run(resolved, show_progress=True)


@app.command("eval")
def evaluate(
    config: Source,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score model.name on data.eval."""
    with explained():
        resolved = _configure(config, overrides)
        check_for_evaluation(resolved)
        from rollgrad.run.assembly import build_mesh
        from rollgrad.run.progress import Progress, describe_evaluation
        from rollgrad.run.trainer import evaluate_model

        # What the rewards print must not get into the result.
        leads = build_mesh(resolved).leads
        with redirect_stdout(sys.stderr), Progress(0, enabled=leads).shown():
            result = evaluate_model(resolved)
        if leads:
            print(json.dumps(result) if as_json else printable(f"{resolved.model.name}: {describe_evaluation(result)}"))


def _configure(source: str, overrides: list[str] | None) -> Config:
    return configure(source, [override_layer(override) for override in overrides or []])


def main() -> None:
    app(prog_name="rollgrad")
