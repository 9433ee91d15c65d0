"""`rollgrad check`: everything about a run that can be known without its weights."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from textwrap import indent
from typing import Any

from rollgrad.config import Config
from rollgrad.data.detokenizer import Detokenizer
from rollgrad.errors import brief
from rollgrad.hardware import choose_device, choose_dtype, free_bytes
from rollgrad.learner.loss import Loss
from rollgrad.models.loading import check_weights
from rollgrad.models.spec import model_spec
from rollgrad.monitoring.trackers import check_trackers
from rollgrad.parallel import Mesh
from rollgrad.preflight.inputs import EVAL, TRAIN, Inputs
from rollgrad.preflight.plan import counted, describe_step, gigabytes, plan_memory, prompt_lengths
from rollgrad.records import Completion, Prompt, Request, Trajectory
from rollgrad.rollouts.client import converse
from rollgrad.rollouts.generator import score
from rollgrad.run.assembly import build_tokenizer
from rollgrad.run.trainer import with_replayed_steps
from rollgrad.storage.run_folder import RunFolder

_NO_ANSWER = "I do not know."
_SHOWN = 2000  # characters of a prompt


def dry_run(config: Config, ranks: int) -> Iterator[str]:
    """Paragraphs for the user. It raises what `train` would, and writes nothing."""
    folder = RunFolder(Path(config.out))
    folder.check(config)
    check_trackers(config.log)
    Loss(config.objective)
    with closing(Inputs(config, training=True, is_rank_zero=True)) as inputs:
        config, settings = with_replayed_steps(config, inputs), config.model
        tokenizer = build_tokenizer(settings)
        policy = model_spec(settings.name, "model.name", settings.trust_remote_code, settings.lora)
        check_weights(settings.name, "model.name")
        device = choose_device(settings.device)
        dtype = choose_dtype(settings.dtype, device)
        context = f" It takes {policy.context_length:,} tokens." if policy.context_length else ""
        yield (
            f"Model: {settings.name} has {policy.weights:,} weights, of which {policy.trained:,} are trained, in "
            f"{str(dtype).removeprefix('torch.')} on {device.type}.{context}"
        )
        prompts = inputs.prompts(tokenizer, policy.context_length)
        for key, some in prompts.items():
            lengths, columns = prompt_lengths(some), ", ".join(inputs.rows[key].columns) or "none"
            among = f" (among {len(lengths)} of them)" * (len(lengths) < len(some))
            yield (
                f"{key}: {counted(len(some), 'prompt')} of {min(lengths):,} to {max(lengths):,} tokens, with a median "
                f"of {median(lengths):,.0f}{among}. Other columns: {columns}."
            )
        for key in prompts:
            if key == TRAIN or inputs.rewards[key] is not inputs.rewards.get(TRAIN):
                yield from _try_out(inputs, key, prompts[key][0], tokenizer, policy.context_length)

        yield describe_step(config) + " " + _describe_run(config, prompts.get(TRAIN))
        memory = plan_memory(config, policy, prompts.get(TRAIN) or prompts.get(EVAL), device, dtype, ranks)
        parts = ", ".join(f"{name} {gigabytes(size)}" for name, size in memory.parts.items())
        yield (
            f"Memory: about {gigabytes(memory.peak)} at the peak{f' on each of {ranks} ranks' * (ranks > 1)}, and "
            f"{gigabytes(free_bytes(device))} is free.\n  {parts}"
        )
        step = folder.checkpoint_step()
        yield f"It would resume {folder.path} from step {step}." if step else f"It would write to {folder.path}."


def _describe_run(config: Config, prompts: Sequence[Prompt] | None) -> str:
    updates = counted(config.steps * config.update.minibatches * config.update.epochs, "update")
    passes = f" Passes over the data: {config.steps * config.rollout.prompts / len(prompts):.3g}." if prompts else ""
    return f"The run has {counted(config.steps, 'step')} and {updates}.{passes}"


def _try_out(inputs: Inputs, key: str, prompt: Prompt, tokenizer: Any, context: int | None) -> Iterator[str]:
    """Shows one prompt, and scores replies to it that are made up."""
    text, answer = Detokenizer(tokenizer), prompt.columns.get("answer")
    answer = answer[0] if isinstance(answer, list | tuple) and answer else answer
    replies = [*([] if answer is None or not str(answer).strip() else [str(answer)]), _NO_ANSWER]
    trials = [_made_up(inputs, key, prompt, reply, tokenizer, context) for reply in replies]
    shown = text(trials[0].prompt_ids)
    shown = shown if len(shown) <= _SHOWN else f"{shown[: _SHOWN // 2]} [...] {shown[-_SHOWN // 2 :]}"
    yield f"Row {prompt.row} of {key}, as the model reads it:\n{indent(shown, '  | ', lambda _: True)}"

    lines = ["Rewards for made-up replies to it:"]
    for reply, trial in zip(replies, trials, strict=True):
        # As a whole group, for a reward that compares its completions.
        size = inputs.config.rollout.group_size
        scores = score(inputs.rewards[key], [prompt] * size, [trial] * size, (inputs.config.seed,))
        means = {name.removeprefix("reward/").removesuffix("/mean"): x for name, x in scores.metrics.items()}
        each = [f"{name} {_number(x)}" for name, x in means.items() if not name.endswith("timeouts")]
        lines.append(f"  {brief(reply, 70)}: {_number(scores.totals[0])} ({', '.join(each)})")
        if trial.episode and len(trial.episode.messages) > 1:
            lines.append(f"    The environment answers: {brief(trial.episode.messages[1].get('content'), 200)}")
    yield "\n".join(lines)


def _made_up(inputs: Inputs, key: str, prompt: Prompt, reply: str, tokenizer: Any, context: int | None) -> Trajectory:
    """The trajectory of a model that says `reply` at every turn."""
    ids, text = tuple(tokenizer.encode(reply, add_special_tokens=False)) or (0,), Detokenizer(tokenizer)
    if inputs.dialogues is None:
        return Trajectory(0, prompt.ids, ids, completion=reply)
    rules = inputs.dialogues.rules(inputs.samplings[key].max_new_tokens, context, frozenset())
    dialogue = inputs.dialogues.play(rules, [(0, prompt)], 1, (inputs.config.seed,), 0, text)

    def generate(requests: Sequence[Request]) -> list[list[Completion]]:
        return [[Completion(ids, (0.0,) * len(ids), "stop")] for _ in requests]

    (played,) = converse(dialogue, generate, Mesh())
    return replace(played, completion=text(played.completion_ids))


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"
