"""Train a tiny model of each architecture for a step, and compare it with its own forward and plain autograd."""

import gc
import logging
import multiprocessing
import resource
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence
from multiprocessing.connection import Connection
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
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one type; default: %(default)s")
    parser.add_argument("--verbose", "-v", action="store_true", help="print tracebacks")
    args = parser.parse_args(arguments)
    known = dict.fromkeys(CAUSAL if args.causal else MULTIMODAL if args.multimodal else CAUSAL + MULTIMODAL)
    if unknown := [name for name in args.types if name not in known]:
        parser.error(f"transformers {transformers.__version__} has no such model type: {', '.join(unknown)}.")

    check("llama")  # so that each process inherits the lazy imports and the compiled kernels
    gc.freeze()  # or a collection would copy every inherited page
    results: dict[str, Result] = {}
    for name in args.types or known:
        results[name] = result = check_isolated(name, args.timeout)
        print(_line(name, result), flush=True)
        if args.verbose and result.traceback:
            print(result.traceback, flush=True)
    gc.unfreeze()
    print(", ".join(f"{count} {status}" for status, count in counts(results).items()))
    if not (args.types or args.causal or args.multimodal):
        args.page.write_text(page(*({name: results[name] for name in names} for names in (CAUSAL, MULTIMODAL))))
        print(f"Wrote {args.page}")
    return int(any(result.failed for result in results.values()))


def check_isolated(model_type: str, timeout: float) -> Result:
    """`check` in a forked process, so that a hang, a segfault or a leftover patch affects no other type."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(model_type, sender))
    process.start()
    sender.close()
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
