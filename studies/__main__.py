"""Runs the studies, keeping their results in studies/results, or writes the docs' tables and figures from those."""

import json
import logging
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from pathlib import Path

from studies import coverage, exhibits, runs
from studies.enumerated import top_p
from studies.page import Exhibit
from studies.plan import OUT, STUDIES
from studies.runs import Record

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
SHOWN = (*STUDIES, "bias", "coverage")
NAMES = ("start", *SHOWN)  # the start has no table of its own


def run(name: str, out: Path) -> Iterable[Record]:
    if name in STUDIES:
        return runs.sweep(STUDIES[name], out)
    return {"start": lambda: runs.evaluate_start(out), "bias": top_p.measure, "coverage": coverage.measure}[name]()


def exhibit(name: str) -> Exhibit:
    if name in STUDIES:
        return exhibits.exhibit(name, _read(name), *_read("start"))
    return {"bias": top_p.exhibit, "coverage": coverage.exhibit}[name](_read(name))


def page_of(name: str) -> Path:
    return DOCS / ("comparisons.md" if name == "coverage" else "studies.md")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m studies", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser("run", help="train what is not yet trained, and keep the results")
    running.add_argument("names", nargs="+", choices=[*NAMES, "all"])
    running.add_argument("--out", type=Path, default=OUT, help="for the runs. Default: %(default)s")
    commands.add_parser("page", help="rewrite the tables and figures in docs/")
    args = parser.parse_args(arguments)
    if args.command == "page":
        for name in SHOWN:
            exhibit(name).publish(name, page_of(name))
        return
    for name in NAMES if "all" in args.names else args.names:
        lines = [json.dumps(record, separators=(",", ":")) + "\n" for record in run(name, args.out)]
        (RESULTS / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


def _read(name: str) -> list[Record]:
    return [*map(json.loads, (RESULTS / f"{name}.jsonl").read_text(encoding="utf-8").splitlines())]


if __name__ == "__main__":
    logging.getLogger("rollgrad").setLevel(logging.ERROR)  # the enumerated completions all end at the length limit
    main()
