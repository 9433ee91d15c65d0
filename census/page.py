"""Writes the results as docs/supported-models.md."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from typing import get_args

import torch
import transformers

from census.check import ROUNDING_FACTOR, TOLERANCE, Result, Status
from census.sizes import HIDDEN, WINDOW

Results = Mapping[str, Result]

_MEANINGS: dict[Status, str] = {
    "fast path": "trains with sequence packing, the paged KV cache and the tiled LM head",
    "plain path": "trains correctly with a slower [fallback](architecture.md#models), and says so at start-up",
    "refused": "stops at start-up with the reason",
    "wrong": "the log-probs or the gradient differ from the model's own",
    "crashed": "raises an unexpected error, or hangs",
    "does not shrink": "untested: no tiny model of this type was built that runs its own forward on text alone",
}

_PAGE = """\
# Supported models

Each `model_type` of transformers {transformers}, and how it trains. A checkpoint's type is in its `config.json`.
`make census` writes this page. These results are from a CPU, in float32, with torch {torch}.

| result | causal language models | image-text-to-text models | meaning |
| --- | --- | --- | --- |
{summary}

## Causal language models

{causal}

## Image-text-to-text models

These are whole checkpoints with their vision towers, trained on text. Some types are in both tables.

{multimodal}

## Method

    make census                         # every type; rewrites this page
    make census ARGS="qwen3_next lfm2"  # some types; -v prints tracebacks
    make census ARGS=--causal           # one section; the other is --multimodal

{method}

The command exits with 1 if any type is wrong or crashes. The tests run the same check on current model families.
A checkpoint may use options that its type's tiny model does not: the [gradient check](gradient-check.md) tests yours.
"""

_METHOD = [
    f"Each type's default config is shrunk to a width of {HIDDEN}, with each of its kinds of layer, and random "
    f"weights. Attention windows are {WINDOW} tokens: longer than the start-up probe's input, and shorter than the "
    "sequences. The sizes are in `census/sizes.py`.",
    "`rollgrad.Trainer` loads the model from a folder, samples three completions of unequal lengths for each of three "
    "prompts, takes a step of SGD, and saves the model. It does so with and without activation checkpointing.",
    "The reference is the model's own forward on each sequence alone, with eager attention and plain autograd, in "
    f"float64 where its code allows. The sampler's log-probs must be within {TOLERANCE:g} of it, and the saved "
    f"update within {TOLERANCE:g} of its norm. If the model's own float32 pass is less exact, the limit is "
    f"{ROUNDING_FACTOR} times its error.",
]


def counts(results: Results) -> dict[Status, int]:
    return {status: sum(result.status == status for result in results.values()) for status in get_args(Status)}


def page(causal: Results, multimodal: Results) -> str:
    summary = [
        f"| {status} | {count} | {counts(multimodal)[status]} | {_MEANINGS[status]} |"
        for status, count in counts(causal).items()
    ]
    method = [textwrap.fill(f"{n}. {text}", 120, subsequent_indent="   ") for n, text in enumerate(_METHOD, 1)]
    return _PAGE.format(
        transformers=transformers.__version__,
        torch=torch.__version__.partition("+")[0],
        summary="\n".join(summary),
        causal=_table(causal),
        multimodal=_table(multimodal),
        method="\n".join(method),
    )


def _table(results: Results) -> str:
    """One row for all the types that have the same result for the same reason."""
    rows: dict[tuple[Status, str], list[str]] = defaultdict(list)
    for name, result in results.items():
        rows[result.status, _note(result)].append(f"`{name}`")
    ordered = sorted(rows, key=lambda row: (get_args(Status).index(row[0]), bool(row[1]), -len(rows[row])))
    lines = [f"| {status} | {', '.join(rows[status, note])} | {note} |" for status, note in ordered]
    return "\n".join(["| result | model types | note |", "| --- | --- | --- |", *lines])


def _note(result: Result) -> str:
    """The reason, without the names and the exceptions that would give each type a row of its own."""
    if result.status == "does not shrink":
        return ""
    note = re.sub(r"trying raised [^;]*", "the fast path raises an error", result.reason)
    note = re.sub(r"\b[A-Z]\w*(For[A-Z]\w+|Model|Decoder)\b", "it", note.removeprefix("model.name: "))
    return note.replace("|", r"\|")
