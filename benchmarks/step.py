"""Time a training step of rollgrad and of TRL's GRPOTrainer on the same work, each in a fresh process.

Both take one AdamW step per rollout, with a KL penalty to the starting model and rewards that differ in every
group: in float32 on CPU, in bfloat16 on CUDA. Times are medians. `score` is the anchor's and the old log-probs.
Memory is the peak resident size on CPU and the allocator's peak on CUDA. The matmul limit is the time for five
forward passes' worth of products (four with LoRA), each prompt once, at the rate measured in this run.
"""

import json
from argparse import Namespace
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.isolation import isolated
from benchmarks.options import training_parser
from benchmarks.records import Machine, Measurement
from benchmarks.workloads import WORKLOADS, Workload


def main() -> None:
    args = _parse()
    machine: Machine = isolated("benchmarks.device:describe")
    versions = {name: version(name) for name in ("transformers", "trl") if find_spec(name)}
    print(machine)
    print(args.model, *(f"{name} {number}" for name, number in versions.items()), sep=", ")
    print(f"{args.warmup} warm-up and {args.steps} timed steps")

    results: dict[str, dict[str, Any]] = {}
    for name in args.workloads:
        workload = WORKLOADS[name]
        print(f"\n{name}: {workload}", flush=True)
        measured, flops = _measure(workload, args)
        figures = _compare(measured, flops / machine.matmul_rate)
        if workload.baseline:
            figures["overhead"] = measured["rollgrad"].seconds / results[workload.baseline]["rollgrad"]["seconds"] - 1
        _show(workload, measured, figures)
        results[name] = {trainer: asdict(measurement) for trainer, measurement in measured.items()} | figures
        if args.json:
            report = {"machine": asdict(machine), "versions": versions, "model": args.model, "workloads": results}
            args.json.write_text(json.dumps(report, indent=2) + "\n")


def _parse() -> Namespace:
    parser = training_parser("benchmarks.step", __doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)} or all (default: base)"
    )
    parser.add_argument("--only", choices=["rollgrad", "trl"], help="run one trainer alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument(
        "--trl-micro-batch",
        type=int,
        choices=[1, 2, 4, 8, 16, 32],
        help="completions in each of TRL's forward passes, if another number is faster on your machine",
    )
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in (*WORKLOADS, "all")]:
        parser.error(f"there is no workload {unknown[0]}. Choose from {', '.join(WORKLOADS)} and all.")
    if args.only != "rollgrad" and not find_spec("trl"):
        parser.error("TRL is not installed. Run pip install -e '.[bench]', or pass --only rollgrad.")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}.")

    chosen = set(WORKLOADS if "all" in args.workloads else args.workloads or ["base"])
    if args.only == "trl":
        chosen = {name for name in chosen if not WORKLOADS[name].baseline}
        if not chosen:
            parser.error(f"TRL has no equivalent of {args.workloads[0]}.")
    chosen |= {WORKLOADS[name].baseline for name in chosen}
    args.workloads = [name for name in WORKLOADS if name in chosen]
    return args


def _measure(workload: Workload, args: Namespace) -> tuple[dict[str, Measurement], float]:
    """Each trainer's measurement, and the FLOPs that rollgrad's step could not have avoided."""
    measured, flops = {}, 0.0
    with TemporaryDirectory() as folder:
        job = isolated("benchmarks.staging:stage", args.model, workload, folder)
        if args.only != "trl":
            measured["rollgrad"] = isolated("benchmarks.with_rollgrad:measure", job, args.warmup, args.steps)
            flops = job.unavoidable_flops(measured["rollgrad"].mean_length)
        if args.only != "rollgrad" and not workload.baseline:
            measured["trl"] = isolated(
                "benchmarks.with_trl:measure", job, args.warmup, args.steps, args.trl_micro_batch
            )
    return measured, flops


def _compare(measured: dict[str, Measurement], limit_seconds: float) -> dict[str, float]:
    ours, theirs = measured.get("rollgrad"), measured.get("trl")
    figures = {}
    if ours:
        figures |= {"limit_seconds": limit_seconds, "share_of_limit": limit_seconds / ours.seconds}
    if ours and theirs:
        figures |= {"speedup": theirs.seconds / ours.seconds, "memory_ratio": ours.peak_bytes / theirs.peak_bytes}
    return figures


def _show(workload: Workload, measured: dict[str, Measurement], figures: dict[str, float]) -> None:
    rows = {
        trainer: {"s/step": one.seconds, **one.phases, "peak GB": one.peak_bytes / 1e9, "length": one.mean_length}
        for trainer, one in measured.items()
    }
    print(" " * 10 + "".join(f"{column:>10}" for column in next(iter(rows.values()))))
    for trainer, row in rows.items():
        print(f"  {trainer:<8}" + "".join(f"{value:10.2f}" for value in row.values()))
    for trainer, one in measured.items():
        if not workload.ends and one.mean_length != workload.new_tokens:
            print(f"  warning: {trainer} ended some completions early, so it did less than the stated work")
    if "speedup" in figures:
        print(f"  rollgrad is {figures['speedup']:.2f}x as fast as TRL, in {figures['memory_ratio']:.2f} of its memory")
    if "overhead" in figures:
        print(f"  overhead on rollgrad's own {workload.baseline}: {figures['overhead']:+.1%}")
    if "share_of_limit" in figures:
        print(
            f"  rollgrad reaches {figures['share_of_limit']:.0%} of the matmul limit ({figures['limit_seconds']:.2f} s)"
        )


if __name__ == "__main__":
    main()
