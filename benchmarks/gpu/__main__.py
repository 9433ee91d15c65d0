"""Test and measure rollgrad on one GPU in under 9 minutes, with no network and no virtual environment.

It runs from a checkout, on random models of Qwen3's 1.7B and 8B shapes. Each stage is a process with a time limit, and
appends each row to results.jsonl as soon as it is measured. The exit status is 1 if any row failed.

For packages that the machine may lack, first run --collect-wheels on a machine with a network, and bring .wheels/.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu import wheels
from benchmarks.gpu.runner import Stage, run_stages, summarize
from benchmarks.isolation import QUIET
from benchmarks.options import positive

ROOT = Path(__file__).resolve().parents[2]
MODELS_BYTES = 24 * 2**30  # both checkpoints, and room to spare

# The seconds are guesses for an H100. Most stages need the first, which also waits for a cold disk, so it has plenty.
STAGES = (
    Stage("models", 80, "benchmarks.gpu.models:build_all"),
    Stage("tests", 80, "benchmarks.gpu.correctness:run_tests", may_warn=True),  # they judge warnings themselves
    Stage("learning", 35, "benchmarks.gpu.correctness:learn"),
    Stage("gradient", 50, "benchmarks.gpu.correctness:check_gradient"),
    Stage("head", 25, "benchmarks.gpu.speed:head"),
    Stage("1.7b", 45, "benchmarks.gpu.speed:train"),
    Stage("8b-lora", 50, "benchmarks.gpu.speed:train"),
    Stage("1.7b-8bit-offload", 45, "benchmarks.gpu.speed:train", needs="bitsandbytes"),
    Stage("8b-nf4", 55, "benchmarks.gpu.speed:train", needs="bitsandbytes"),
    Stage("decoding", 65, "benchmarks.gpu.speed:decode"),
)
WITHOUT_MODELS = {"tests", "learning", "head"}


def main() -> None:
    start, args = time.time(), _parse()
    if args.collect_wheels:
        wheels.collect(ROOT, args.collect_wheels)
        return
    names = set(args.stages or [stage.name for stage in STAGES])
    names |= {"models"} if names - WITHOUT_MODELS else set()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stages are ended too

    with TemporaryDirectory() as site, TemporaryDirectory(dir=_fastest_folder()) as scratch:
        wheels.install_missing(ROOT, Path(site))
        has_cuda = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
        if not args.tiny and subprocess.run(has_cuda).returncode:
            sys.exit("torch finds no CUDA device. To rehearse on the CPU, pass --tiny.")
        path = [site, str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(QUIET, PYTHONPATH=os.pathsep.join(path), HF_HUB_OFFLINE="1")
        stages = [stage for stage in STAGES if stage.name in names]
        rows = run_stages(stages, start + args.seconds, args.out, Path(scratch), args.tiny)
    print(f"\n{summarize(rows)}\nIt took {time.time() - start:.0f} s. results.jsonl and log.txt are in {args.out}.")
    sys.exit(any(row["status"] == "failed" for row in rows))


def _parse() -> Namespace:
    names = [stage.name for stage in STAGES]
    parser = ArgumentParser(
        "python3 -m benchmarks.gpu", description=__doc__, formatter_class=RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(names)} (default: all of them)")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), metavar="FOLDER", help="(default: %(default)s)")
    parser.add_argument(
        "--seconds",
        type=positive,
        default=sum(stage.seconds for stage in STAGES),
        metavar="N",
        help="the time that the chosen stages share (default: %(default)s)",
    )
    parser.add_argument("--tiny", action="store_true", help="rehearse with tiny models, on the CPU if there is no GPU")
    parser.add_argument(
        "--collect-wheels",
        metavar="PYTHON_VERSION",
        help="only download wheels to .wheels/, for x86-64 Linux with this Python, such as 3.12",
    )
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in names]:
        parser.error(f"there is no stage {unknown[0]}. Choose from {', '.join(names)}.")
    return args


def _fastest_folder() -> str | None:
    """Where the models go: in memory if it has room, as a rented machine's disk may be slow."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > MODELS_BYTES else None


if __name__ == "__main__":
    main()
