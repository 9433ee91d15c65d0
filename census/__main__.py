"""Train a tiny model of each architecture for a step, and compare it with its own forward and plain autograd."""

import gc
import logging
import multiprocessing
import os
import resource
import sys
import warnings
from argparse import ArgumentParser
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import transformers

from census.check import Result, check
from census.page import counts, page
from census.shrink import CAUSAL, MULTIMODAL

PAGE = Path(__file__).parents[1] / "docs" / "supported-models.md"
MAX_BYTES = 8 * 2**30  # for one type's process


def main(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="python -m census", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="default: all, and the page is written")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--causal", action="store_true", help="only causal language models")
    only.add_argument("--multimodal", action="store_true", help="only image-text-to-text models, trained on text")
    parser.add_argument("--page", type=Path, default=PAGE, help="default: docs/supported-models.md")
    parser.add_argument("--jobs", "-j", type=int, default=min(os.cpu_count() or 1, 8), help="default: %(default)s")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one type; default: %(default)s")
    parser.add_argument("--verbose", "-v", action="store_true", help="print tracebacks")
    args = parser.parse_args(arguments)
    if args.jobs < 1 or not 0 < args.timeout < 10**6:
        parser.error("--jobs must be at least 1, and --timeout between 0 and 1,000,000.")
    known = dict.fromkeys(CAUSAL if args.causal else MULTIMODAL if args.multimodal else CAUSAL + MULTIMODAL)
    if unknown := [name for name in args.types if name not in known]:
        parser.error(f"transformers {transformers.__version__} has no such model type: {', '.join(unknown)}.")

    check("llama")  # so that each process inherits the lazy imports and the compiled kernels
    gc.freeze()  # or a collection would copy every inherited page
    results: dict[str, Result] = {}
    for name, result in check_isolated(args.types or known, args.jobs, args.timeout):
        results[name] = result
        print(_line(name, result), flush=True)
        if args.verbose and result.traceback:
            print(result.traceback, flush=True)
    gc.unfreeze()
    print(", ".join(f"{count} {status}" for status, count in counts(results).items()))
    if not (args.types or args.causal or args.multimodal):
        args.page.write_text(page(*({name: results[name] for name in names} for names in (CAUSAL, MULTIMODAL))))
        print(f"Wrote {args.page}")
    return int(any(result.failed for result in results.values()))


def check_isolated(model_types: Iterable[str], jobs: int, timeout: float) -> Iterator[tuple[str, Result]]:
    """`check` in a forked process for each type, so that a hang, a segfault or a leftover patch affects no other."""
    context = multiprocessing.get_context("fork")
    waiting = deque(model_types)
    running: deque[tuple[str, BaseProcess, Connection]] = deque()
    while waiting or running:
        while waiting and len(running) < jobs:
            name, (receiver, sender) = waiting.popleft(), context.Pipe(duplex=False)
            with sender:
                process: BaseProcess = context.Process(target=_send_result, args=(name, sender), daemon=True)
                process.start()
            running.append((name, process, receiver))
        name, process, connection = running.popleft()
        yield name, _receive_result(process, connection, timeout)


def _receive_result(process: BaseProcess, receiver: Connection, timeout: float) -> Result:
    try:
        return receiver.recv() if receiver.poll(timeout) else Result("crashed", f"no result in {timeout:g} s")
    except EOFError:
        process.join()
        return Result("crashed", f"its process ended with code {process.exitcode}")
    finally:
        process.kill()
        process.join()
        receiver.close()


def _send_result(model_type: str, sender: Connection) -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    sender.send(check(model_type))


def _line(name: str, result: Result) -> str:
    errors = "" if result.gradient_error is None else f"{result.logprob_error:.0e} {result.gradient_error:.0e}"
    return f"{name:<26} {result.status:<15} {errors:<11} {result.reason}".rstrip()


if __name__ == "__main__":
    torch.set_num_threads(1)  # the models are too small for more, and a thread pool does not survive a fork
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    sys.exit(main())
