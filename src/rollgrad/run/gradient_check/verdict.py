"""Runs the comparisons, words their results, and on a mismatch finds what to turn off."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import TypeVar

import torch

from rollgrad.config import Config
from rollgrad.config.section import Section
from rollgrad.errors import UserError, without_warnings
from rollgrad.fast_paths import FAST_PATHS, VARIABLE, disabled, is_enabled
from rollgrad.hardware import choose_device, choose_dtype
from rollgrad.preflight.inputs import Inputs
from rollgrad.run.gradient_check.comparison import CHECKPOINTING, Comparison, Difference, compare
from rollgrad.run.gradient_check.plain import exact_matmuls, has_reduced_matmuls
from rollgrad.run.gradient_check.rollout import GROUP_SIZE, NEW_TOKENS, PROMPT_TOKENS, PROMPTS

S = TypeVar("S", bound=Section)
Show = Callable[[str], None]

_FLOAT32, _TF32, _BFLOAT16 = "float32", "float32 with TF32 matmuls", "bfloat16"
# Where turning off either of two paths is a cure, the earlier one here is kept: it saves more time or memory.
_KEPT_FIRST = ("tiled_head", "packing", CHECKPOINTING, "cpu_kernels")
# Rounding has a long tail, as where it flips a ReLU. So an error within this many tolerances must show on a second
# rollout too, which a fault does.
_NARROW_MISS = 3


def check_gradient(config: Config, ranks: int, show: Show) -> bool:
    """Whether the fast paths give plain autograd's gradient. It shows its results as they come, and writes nothing."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("--gradient compares in one process, and does not cover sharding. Start it without torchrun.")
    device = choose_device(config.model.device)
    arithmetics = [_FLOAT32]
    # The run's own first. Its noise can hide a small fault, which float32 then shows.
    if choose_dtype(config.model.dtype, device) == torch.bfloat16:
        arithmetics.insert(0, _BFLOAT16)
    elif has_reduced_matmuls():
        arithmetics.insert(0, _TF32)

    with closing(Inputs(_small(config), training=True, is_rank_zero=True)) as inputs:
        show(_introduction(config, device, ranks))
        results: list[Comparison] = []
        for arithmetic in arithmetics:
            with without_warnings() if results else nullcontext():
                results.append(_compare(inputs, arithmetic))
            show(_describe(arithmetic, results[-1]))
        if all(result.passes for result in results):
            show("Passed: the fast paths give the gradient of plain autograd.")
            return True

        show("Mismatch. Turning paths off to find its cause:")
        paths = list(dict.fromkeys(path for result in results for path in result.paths))
        if culprits := _find_culprits(inputs, arithmetics, paths, show):
            advice = f"The check passes without {' and '.join(culprits)}. Set {_settings(culprits)}"
        elif results[-1].passes:
            cure = "Set model.dtype=float32" if arithmetics[0] == _BFLOAT16 else "Turn TF32 off"
            advice = f"No fast path is the cause, and the check passes in float32. {cure}"
        else:
            advice = "It stays with every fast path off, so no setting cures it. Do not train with this set-up"
        show(f"Failed. {advice}, and report this output as a bug in rollgrad.")
        return False


def _changed(section: S, **keys: object) -> S:
    return section.model_copy(update=keys)


def _small(config: Config) -> Config:
    """The run as it is checked: one optimizer step, with no optimizer state, rewards, evaluation or other ranks."""
    objective, rollout = config.objective, config.rollout
    # Every term that is on weighs the same, so that a fault in a small one does not hide behind the policy term.
    objective = _changed(
        objective,
        entropy_bonus=float(bool(objective.entropy_bonus)),
        advantage=_changed(objective.advantage, value_coef=float(bool(objective.advantage.value_coef))),
        anchors={name: _changed(each, coef=float(bool(each.coef))) for name, each in objective.anchors.items()},
        terms=tuple(_changed(term, coef=float(bool(term.coef))) for term in objective.terms),
    )
    return _changed(
        config,
        objective=objective,
        rewards=(),
        data=_changed(config.data, eval=None),
        sampling=_changed(config.sampling, max_new_tokens=min(config.sampling.max_new_tokens, NEW_TOKENS)),
        rollout=_changed(rollout, engine="builtin") if rollout.engine == "vllm" else rollout,
        update=_changed(config.update, optimizer="sgd", minibatches=1, epochs=1),
        parallel=_changed(config.parallel, tensor=1, context=1),
    )


def _compare(inputs: Inputs, arithmetic: str, off: Sequence[str] = ()) -> Comparison:
    model = _changed(inputs.config.model, dtype="bfloat16" if arithmetic == _BFLOAT16 else "float32")
    if CHECKPOINTING in off:
        model = _changed(model, activation_checkpointing=False)
    with (
        disabled(*(path for path in FAST_PATHS if path in off)),
        exact_matmuls() if arithmetic == _FLOAT32 else nullcontext(),
    ):
        config = _changed(inputs.config, model=model)
        result = compare(config, inputs)
        if not 1 < result.excess < _NARROW_MISS:
            return result
        with without_warnings():
            return replace(compare(_changed(config, seed=config.seed + 1), inputs), is_repeat=True)


def _find_culprits(inputs: Inputs, arithmetics: Sequence[str], paths: list[str], show: Show) -> list[str]:
    """The paths that must be off for the check to pass, if that does it. It turns all off, then each on again."""

    def passes(off: list[str]) -> bool:
        if not off:
            return False
        with without_warnings():
            result = all(_compare(inputs, arithmetic, off).passes for arithmetic in arithmetics)
        show(f"  without {', '.join(off)}: {'passes' if result else 'fails'}")
        return result

    if not passes(paths):
        return []
    for path in sorted(paths, key=lambda path: (*_KEPT_FIRST, path).index(path)):
        if passes(others := [other for other in paths if other != path]):
            paths = others
    return paths


def _settings(culprits: Sequence[str]) -> str:
    switches = ",".join(path for path in FAST_PATHS if path in culprits or not is_enabled(path))
    settings = [f"{VARIABLE}={switches} in the environment"] * any(path in FAST_PATHS for path in culprits)
    return " and ".join(settings + ["model.activation_checkpointing=false"] * (CHECKPOINTING in culprits))


def _introduction(config: Config, device: torch.device, ranks: int) -> str:
    engine, tokens = config.rollout.engine, min(config.sampling.max_new_tokens, NEW_TOKENS)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    source = config.rollout.path if engine == "replay" else "the builtin engine"
    source = "the data" if config.objective.is_supervised and engine != "replay" else source
    lines = [
        f"Checking the gradient of {config.model.name} on {where}, against plain autograd through its own forward.",
        f"The rollout is small: {PROMPTS} prompts, cut to their last {PROMPT_TOKENS} tokens, each with {GROUP_SIZE} "
        f"completions of up to {tokens} tokens from {source} and one of random tokens.",
        "So that no gradient is 0 or hidden, the advantages are random, the trained weights are perturbed by 1%, and "
        "each loss term in use has the coefficient 1.",
    ]
    if engine == "vllm":
        lines.append("Not covered: vLLM. In a run, the metric mismatch/mean_abs compares it with the trainer.")
    if ranks > 1:
        lines.append(f"Not covered: sharding over {ranks} ranks. This runs in one process.")
    return "\n".join(lines)


def _describe(arithmetic: str, result: Comparison) -> str:
    def line(label: str, difference: Difference, unjudged: str | None = None) -> str:
        judgement = f"{'ok' if difference.excess <= 1 else 'MISMATCH'} (tolerance {difference.tolerance:.1e})"
        judgement = f"not judged, as {unjudged}" if unjudged else judgement
        return f"  {label:<26}{difference.error:<9.1e}{judgement}{f', in {difference.where}' * bool(difference.where)}"

    lines = [
        f"\nIn {arithmetic}, on {result.tokens} tokens of {result.completions} completions, in {result.micro_batches} "
        "micro-batches:",
        f"  paths in use: {', '.join(result.paths) or 'none'}",
        line("gradient, relative error", result.gradient),
        line("worst tensor", result.tensor),
        line("worst per-token output", result.outputs),
    ]
    if result.sampler:
        lines.append(line("sampler's log-probs, mean", result.sampler, result.inexact_sampler))
    if result.is_repeat:
        lines.append("  This is a second rollout. The first missed a tolerance narrowly, as rounding sometimes does.")
    return "\n".join(lines)
