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
from transformers.models.auto import modeling_auto

from census.check import Result, check
from census.page import counts, page

PAGE = Path(__file__).parents[1] / "docs" / "supported-models.md"
MODEL_TYPES = {  # by whether they are multimodal
    False: list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    True: list(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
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
    sections = [False] if args.causal else [True] if args.multimodal else [False, True]
    if unknown := [name for name in args.types if not any(name in MODEL_TYPES[section] for section in sections)]:
        parser.error(f"transformers {transformers.__version__} has no such model type: {', '.join(unknown)}.")

    check("llama")  # so that each process inherits the lazy imports and the compiled kernels
    gc.freeze()  # or a collection would copy every inherited page
    results: dict[bool, dict[str, Result]] = {section: {} for section in sections}
    for multimodal, found in results.items():
        for name in MODEL_TYPES[multimodal]:
            if name in args.types or not args.types:
                found[name] = result = check_isolated(name, multimodal, args.timeout)
                print(_line(name + " (multimodal)" * multimodal, result), flush=True)
                if args.verbose and result.traceback:
                    print(result.traceback, flush=True)
        if found:
            print(", ".join(f"{count} {status}" for status, count in counts(found).items()), flush=True)
    gc.unfreeze()
    if not args.types and len(sections) == 2:
        args.page.write_text(page(results[False], results[True]))
        print(f"Wrote {args.page}")
    return int(any(result.failed for found in results.values() for result in found.values()))


def check_isolated(model_type: str, multimodal: bool, timeout: float) -> Result:
    """`check` in a forked process, so that a hang, a segfault or a leftover patch affects no other type."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(model_type, multimodal, sender))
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


def _send_result(model_type: str, multimodal: bool, sender: Connection) -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    sender.send(check(model_type, multimodal=multimodal))


def _line(name: str, result: Result) -> str:
    errors = "" if result.gradient_error is None else f"{result.logprob_error:.0e} {result.gradient_error:.0e}"
    return f"{name:<36} {result.status:<15} {errors:<11} {result.reason}".rstrip()


if __name__ == "__main__":
    torch.set_num_threads(1)  # the models are too small for more, and a thread pool does not survive a fork
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    sys.exit(main())
