"""Run a study: train what is not yet trained, then write its table and figure."""

import logging
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers

from studies import anchor, mismatch, reuse, simko, top_p
from studies.lab import Lab
from studies.page import Exhibit

STUDIES: dict[str, Callable[[Lab], Exhibit]] = {
    "simko": simko.run,
    "top-p": top_p.run,
    "anchor": anchor.run,
    "reuse": reuse.run,
    "mismatch": mismatch.run,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m studies", description=__doc__)
    parser.add_argument("name", choices=[*STUDIES, "all"])
    parser.add_argument("--out", type=Path, default=Path("runs/studies"), help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=Lab.seeds, help="default: %(default)s")
    parser.add_argument("--size", type=float, default=Lab.size, help="scales every count of steps: try 0.05")
    parser.add_argument("--page", type=Path, help="also rewrite the tables and figures of this page: docs/studies.md")
    args = parser.parse_args(arguments)
    if args.seeds < 1 or not args.size > 0:
        parser.error("--seeds and --size must be above 0.")
    if args.page and not args.page.is_file():
        parser.error(f"--page: there is no file {args.page}.")

    lab = Lab(args.out, args.seeds, args.size)
    for name in STUDIES if args.name == "all" else [args.name]:
        exhibit = STUDIES[name](lab)
        exhibit.write(name, lab.out / name)
        if args.page:
            exhibit.publish(name, args.page)
        print(f"\n{exhibit.tables}\n\nThe table, the figure and the runs are in {lab.out / name}\n")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the model is too small for more, and CPU time is then comparable with wall time
    transformers.logging.disable_progress_bar()
    # Every answer here ends at the length limit, and the mismatch is on purpose, so the warnings would be noise.
    logging.getLogger("rollgrad").setLevel(logging.ERROR)
    main()
