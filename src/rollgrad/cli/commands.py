"""The commands. They import torch and transformers only once the configuration has been checked."""

import io
import json
import logging
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from signal import SIGINT
from typing import Annotated

import typer

import rollgrad
from rollgrad.config import Config, parse_override
from rollgrad.config.json_schema import json_schema
from rollgrad.errors import RankZeroError, UserCodeError, UserError, first_line, format_error, printable
from rollgrad.preflight.checks import check_for_evaluation, check_for_training, checked_samples_file
from rollgrad.recipes import RECIPES, configure, configure_evaluation

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Source = Annotated[str, typer.Argument(metavar="CONFIG", help=f"A YAML file, or a recipe: {', '.join(RECIPES)}.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Dotted keys with YAML values: update.lr=1e-5.")
]
Step = Annotated[str | None, typer.Option(metavar="N|best", help="A step that the run has kept. Default: its last.")]

# Seconds. torchrun ends all ranks once one has failed, and rank 0 must have given its reason by then.
_RANK_ZERO_REPORTS_WITHIN = 10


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
    with _exit_on_error():
        resolved = _configure(config, overrides)
        check_for_training(resolved)
        from rollgrad.run.loop import run

        run(resolved, show_progress=True)


@app.command("eval")
def evaluate(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, a recipe, a run or a checkpoint.")],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the samples, as JSON Lines.")] = None,
    step: Step = None,
) -> None:
    """Score model.name, or a step of a run, on data.eval."""
    with _exit_on_error():
        resolved = configure_evaluation(config, [parse_override(override) for override in overrides or []], step)
        check_for_evaluation(resolved)
        save = checked_samples_file(save)
        from rollgrad.monitoring.progress import Progress, describe_evaluation
        from rollgrad.parallel import Mesh
        from rollgrad.run.assembly import build_mesh
        from rollgrad.run.signals import StopRequests
        from rollgrad.run.trainer import evaluate_model

        is_rank_zero = build_mesh(resolved).is_rank_zero
        stop, progress = StopRequests(Mesh()), Progress(0, enabled=is_rank_zero)  # no rank waits for the others
        # What the rewards print must not get into the result.
        with redirect_stdout(sys.stderr), progress.shown(), stop.listening(), stop.interruptible():
            result = evaluate_model(resolved, save)
        if is_rank_zero:
            print(json.dumps(result) if as_json else printable(f"{resolved.model.name}: {describe_evaluation(result)}"))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write the model.")],
    step: Step = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="D", help="float32, bfloat16 or float16. Default: the source checkpoint's.")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write the adapter, in float32, and do not merge it.")
    ] = False,
) -> None:
    """Write a step of a run as a model for transformers, vLLM and the like."""
    with _exit_on_error():
        from rollgrad.monitoring.progress import Progress
        from rollgrad.run import export as exporting

        with (progress := Progress(0, enabled=True)).shown():
            progress.set_status("Exporting")
            progress.print(
                exporting.describe_export(exporting.export(run, folder, step, dtype, adapter=adapter), folder)
            )


@app.command()
def check(
    config: Source,
    overrides: Overrides = None,
    ranks: Annotated[int | None, typer.Option(min=1, metavar="N", help="Plan for this many ranks.")] = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(metavar="GB", help="Plan for a GPU with this much memory, which need not be here."),
    ] = None,
    gradient: Annotated[
        bool, typer.Option("--gradient", help="Load the model, and compare the fast paths' gradient with autograd's.")
    ] = False,
) -> None:
    """Check the data, the rewards and the memory without loading the model, or check the gradient."""
    with _exit_on_error():
        if gpu_memory is not None and not 1 <= gpu_memory * 2**30 < math.inf:
            raise UserError(f"--gpu-memory is {gpu_memory:g}. Give a size in GB above 0, as in --gpu-memory 24.")
        if gpu_memory is not None and gradient:
            raise UserError("--gradient runs on this machine's device, and --gpu-memory plans for another. Drop one.")
        resolved = _configure(config, overrides)
        ranks = ranks or resolved.parallel.tensor * resolved.parallel.context
        check_for_training(resolved, ranks)
        from rollgrad.monitoring.progress import Progress

        progress, passed = Progress(0, enabled=True), True
        with progress.shown():
            if gradient:
                from rollgrad.run.gradient_check import check_gradient

                passed = check_gradient(resolved, ranks, progress.print)
            else:
                from rollgrad.preflight.dry_run import dry_run

                for paragraph in dry_run(resolved, ranks, gpu_bytes=int(gpu_memory * 2**30) if gpu_memory else None):
                    progress.print(paragraph)
    raise typer.Exit(0 if passed else 1)


@app.command()
def sweep(
    config: Source,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=A,B,C]...", help="Keys and their values: seed=0,1,2.")
    ] = None,
) -> None:
    """Train once for each combination of values, in folders under `out`."""
    with _exit_on_error():
        from rollgrad.sweep import run_sweep

        status = run_sweep(config, overrides or [])
    raise typer.Exit(status)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs, or of a sweep.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Where to write the page.")] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="RUN", help="What to compare the others with. Default: the first.")
    ] = None,
) -> None:
    """Write one self-contained HTML page about one run or many."""
    with _exit_on_error():
        from rollgrad.report import write_report

        print(printable(f"The report is in {write_report(runs, out, baseline)}"))


@app.command()
def schema() -> None:
    """Print the JSON schema of a configuration file, for an editor."""
    print(json.dumps(json_schema(), indent=1))


def _configure(source: str, overrides: list[str] | None) -> Config:
    return configure(source, [parse_override(override) for override in overrides or []])


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does: its encoding may lack a prompt's letters
    # peft imports it, and on some CPUs it then asks for a kernel that rollgrad never calls.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    app(prog_name="rollgrad")


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Turns an expected failure into a message and an exit status."""
    try:
        yield
    except KeyboardInterrupt as stop:
        raise typer.Exit(128 + getattr(stop, "number", SIGINT)) from None
    except RankZeroError:
        time.sleep(_RANK_ZERO_REPORTS_WITHIN)
        raise typer.Exit(1) from None
    except (UserError, UserCodeError, FloatingPointError) as error:
        _fail(format_error(error))
    except (RuntimeError, MemoryError) as error:
        if "torch" in sys.modules and _is_out_of_memory(error):
            _fail(f"Error: out of memory: {first_line(error)}\n`rollgrad check` shows what takes it.")
        if not re.search("Connection (closed|reset) by peer", str(error)):
            raise
        _fail(f"Rank {os.environ.get('RANK')} stops, as another rank has failed.")
    except BrokenPipeError:
        raise
    except OSError as error:
        _fail(f"Error: {error}\nOnce that is put right, the same command goes on from the last checkpoint.")


def _is_out_of_memory(error: BaseException) -> bool:
    from rollgrad.hardware import is_out_of_memory

    return is_out_of_memory(error)


def _fail(message: str) -> None:
    print(printable(message), file=sys.stderr)
    raise typer.Exit(1) from None
