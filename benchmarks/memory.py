"""Compare the peak memory of `rollgrad train` on a CPU with the estimate of `rollgrad check`. It needs Linux.

A run has 2 steps of 2 prompts x 4, 64 + 16 tokens, in float32, with a KL penalty to the starting model. It writes a
checkpoint and the final model. `peak` is the process's peak resident size, and `anonymous` is the sampled peak without
mapped files. A GB is 2**30 bytes, as in `rollgrad check`.
"""

import json
import os
import re
import subprocess
import sys
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.isolation import QUIET, isolated
from benchmarks.workloads import KL_COEF

GB = 2**30
PROMPT_TOKENS = (64, 64)
SAMPLING_INTERVAL = 0.01  # seconds
_ESTIMATE = re.compile(r"Memory: about ([\d.,]+) ([GM])B.*(\n  .*)*")

SETTINGS = (
    *("model.device=cpu", "model.dtype=float32", f"objective.anchors.start.coef={KL_COEF}", "steps=2"),
    *(f"rollout.prompts={len(PROMPT_TOKENS)}", "rollout.group_size=4", "sampling.max_new_tokens=16"),
    "rewards=[benchmarks.workloads:noise]",
)
_SMOL = "model.name=HuggingFaceTB/SmolLM2-{}-Instruct".format
RUNS = {  # the number of ranks, and the settings
    "1.7b-lora": (1, (_SMOL("1.7B"), "model.lora={}")),
    "1.7b-nf4": (1, (_SMOL("1.7B"), "model.lora={}", "model.quantize=nf4")),
    "360m-8bit": (1, (_SMOL("360M"), "update.optimizer=adamw_8bit")),
    "135m": (1, (_SMOL("135M"),)),
    "135m-2-ranks": (2, (_SMOL("135M"),)),
}


def main() -> None:
    parser = ArgumentParser(
        "python -m benchmarks.memory", description=__doc__, formatter_class=RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="RUN|KEY=VALUE", help=f"{', '.join(RUNS)} (default: all of them)")
    words = parser.parse_args().words
    overrides, names = [word for word in words if "=" in word], [word for word in words if "=" not in word]
    if unknown := [name for name in names if name not in RUNS]:
        parser.error(f"there is no run {unknown[0]}. Choose from {', '.join(RUNS)}.")
    os.environ.update(QUIET, GLOO_SOCKET_IFNAME="lo")
    for name in names or RUNS:
        ranks, settings = RUNS[name]
        print(name, *overrides, flush=True)
        with TemporaryDirectory() as folder:
            _measure([*SETTINGS, *settings, *overrides], ranks, Path(folder))


def parse_estimate(output: str) -> float:
    """The peak in bytes, from the output of `rollgrad check`."""
    if not (found := _ESTIMATE.search(output)):
        raise ValueError(f"rollgrad check gave no estimate: {output[-300:]}")
    return float(found[1].replace(",", "")) * (GB if found[2] == "G" else 2**20)


def _measure(settings: list[str], ranks: int, folder: Path) -> None:
    keys = dict(setting.split("=", 1) for setting in settings)  # the last value of each
    prompts = isolated("benchmarks.staging:prompts_for", keys["model.name"], PROMPT_TOKENS)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    (folder / "run.yaml").write_text(json.dumps({"data": {"train": str(folder / "prompts.jsonl")}}))
    keys.setdefault("out", str(folder / "run"))
    arguments = [str(folder / "run.yaml"), *map("=".join, keys.items())]

    output, _ = _run(["rollgrad", "check", *arguments, "--ranks", str(ranks)], folder / "check.log")
    estimate = parse_estimate(output)
    print(f"  {_ESTIMATE.search(output)[0]}", flush=True)

    torchrun = ["torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", str(ranks), "-m"]
    output, peaks = _run([*torchrun * (ranks > 1), "rollgrad", "train", *arguments], folder / "train.log")
    for rank in range(ranks):
        peak, anonymous = (peaks[rank if ranks > 1 else None][field] for field in ("VmHWM", "RssAnon"))
        print(
            f"  {f'rank {rank}: ' * (ranks > 1)}peak {peak / GB:.2f} GB, anonymous {anonymous / GB:.2f} GB; "
            f"check says {estimate / peak:.2f} of the one and {estimate / anonymous:.2f} of the other"
        )
    for row in map(json.loads, Path(keys["out"], "metrics.jsonl").read_text().splitlines()):
        shown = ("time/step", "time/sample", "mismatch/mean_abs", "completion/mean_length", "grad_norm")
        print(f"  step {row['step']}:", ", ".join(f"{key} {row[key]:.3g}" for key in shown if row.get(key) is not None))
    for warning in re.findall(r"^Warning.*", output, re.MULTILINE):
        print(f"  {warning}")


def _run(command: list[str], log: Path) -> tuple[str, dict[int | None, dict[str, int]]]:
    """Runs a module. Returns its output, and the peaks in bytes of its process (under None) and of each rank's."""
    peaks: dict[int | None, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=file, stderr=subprocess.STDOUT)
    pids: dict[int | None, int] = {None: process.pid}
    next_search = 0.0
    while process.poll() is None:
        with suppress(OSError, psutil.Error):  # a process may end between any two lines
            if time.monotonic() > next_search:  # listing the children reads all of /proc
                next_search = time.monotonic() + 1
                ranks = {child.pid: child.environ().get("RANK") for child in psutil.Process(process.pid).children()}
                pids |= {int(rank): pid for pid, rank in ranks.items() if rank}
        for rank, pid in pids.items():
            with suppress(OSError):
                for field, size in re.findall(r"(VmHWM|RssAnon):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
                    peaks[rank][field] = max(peaks[rank][field], 1024 * int(size))
        time.sleep(SAMPLING_INTERVAL)
    if process.returncode:
        raise SystemExit(f"{log.read_text()}\n{' '.join(command[:2])} ended with status {process.returncode}.")
    return log.read_text(), peaks


if __name__ == "__main__":
    main()
