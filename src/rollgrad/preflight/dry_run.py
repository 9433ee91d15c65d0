"""`rollgrad check`: everything about a run that can be known without the policy's weights."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from statistics import fmean, median
from textwrap import indent
from typing import Any

import torch

from rollgrad.config import Config
from rollgrad.config.data import RewardConfig
from rollgrad.config.sources import EVAL, TRAIN, Source
from rollgrad.data.detokenizer import Detokenizer
from rollgrad.data.tokenization import Prompts
from rollgrad.environments.transcript import EpisodeLimits
from rollgrad.errors import UserError, brief
from rollgrad.hardware import choose_device, choose_dtype, free_bytes
from rollgrad.learner.loss import Loss
from rollgrad.models.loading import check_weights
from rollgrad.models.policy import policy_settings
from rollgrad.models.spec import ModelSpec, policy_spec
from rollgrad.monitoring.callbacks import Callbacks
from rollgrad.monitoring.trackers import check_trackers
from rollgrad.parallel import Mesh
from rollgrad.preflight.inputs import Inputs
from rollgrad.preflight.memory import (
    RUNTIME_BYTES,
    USABLE_SHARE,
    MemoryEstimate,
    check_memory,
    gigabytes,
    spaced_prompts,
)
from rollgrad.records import Prompt, Trajectory
from rollgrad.rewards.arguments import field_at
from rollgrad.rollouts.client import answering, run_turns
from rollgrad.rollouts.rewarding import compute_rewards
from rollgrad.storage.branching import pending_branch
from rollgrad.storage.run_folder import RunFolder

_NO_ANSWER = "I do not know."
_ANSWERS = ("answer", "solution")
_SHOWN = 2000  # characters of a prompt
_SMALL_MODEL = 10**9  # weights; a guess


def dry_run(config: Config, ranks: int, gpu_bytes: int | None = None) -> Iterator[str]:
    """Yields the paragraphs to show. It raises what `train` would, and writes nothing.

    With `gpu_bytes` it plans for a GPU of that size that has bfloat16, whatever the device here.
    """
    folder = RunFolder(Path(config.out))
    folder.check(folder.with_planned_steps(config))
    check_trackers(config.log)
    Loss(config.objective)
    Callbacks(config)
    branch = pending_branch(config, folder)
    with closing(Inputs(config, training=True, is_rank_zero=True, started=folder.started())) as inputs:
        config, settings = inputs.config, policy_settings(config)
        policy = policy_spec(settings)
        check_weights(settings.name, "model.name")
        _check_layers(config, policy)
        if gpu_bytes is None:
            device = choose_device(settings.device)
            dtype = choose_dtype(settings.dtype, device)
        else:
            device, dtype = torch.device("cuda"), torch.float32 if settings.dtype == "float32" else torch.bfloat16
        context = f" Its context is {policy.context_length:,} tokens." if policy.context_length else ""
        size = f"has {policy.weights:,} weights, of which {policy.trained:,} are" if policy.weights else "is"
        where = f"in {str(dtype).removeprefix('torch.')} on {device.type}"
        yield f"Model: {settings.name} {size} trained, {where}.{context}"
        prompts = inputs.prompts(policy.context_length)
        inputs.count_steps(prompts)
        config, tried = inputs.config, set[str]()
        parts = {key: prompts[source.split].parts[source.name] for key, source in inputs.sources.items()}
        for key, part in parts.items():
            yield from _describe_source(inputs, key, part)
        for key, source in inputs.sources.items():
            if source.split == TRAIN and config.objective.is_supervised:
                yield _describe_demonstration(inputs, key, parts[key][0])
            elif key in inputs.rewards and (source.split == TRAIN or source.rewards_key not in tried):
                tried.add(source.rewards_key)
                yield from _try_rewards(inputs, source, parts[key][0], policy.context_length)

        rows = prompts.get(TRAIN) if config.data.train is not None else None
        yield describe_step(config) + " " + _describe_run(config, rows)
        yield from learning_rate_advice(config, policy.weights, has_adapters=bool(policy.adapters))
        free = free_bytes(device) if gpu_bytes is None else max(gpu_bytes - RUNTIME_BYTES["cuda"], 0)
        memory = check_memory(config, policy, prompts.get(TRAIN) or prompts.get(EVAL), device, dtype, ranks, free)
        if memory is None:
            yield "Memory: it cannot be estimated for this model."
        else:
            yield _describe_memory(memory, ranks, free, gpu_bytes)
        step = folder.checkpoint_step()
        yield f"It would resume {folder.path} from step {step}." if step else f"It would write to {folder.path}."
        if branch:
            yield f"It would go on from step {branch.step} of {branch.folder.path}."


def learning_rate_advice(config: Config, weights: int, *, has_adapters: bool) -> Iterator[str]:
    """A note, if the rate was left at a default that is likely to teach this run nothing."""
    is_rl = not (config.objective.is_supervised or config.distills)
    if config.update.changed("lr") or (is_rl and not has_adapters and not 0 < weights < _SMALL_MODEL):
        return
    what = "LoRA" if has_adapters else "a model of this size" if is_rl else "SFT or distillation"
    yield (
        f"update.lr is {config.update.lr:g}, which suits RL on all the weights of a large model. For {what}, try "
        f"update.lr={'1e-4' if has_adapters else '1e-5'}."
    )


def _describe_source(inputs: Inputs, key: str, prompts: Prompts) -> Iterator[str]:
    columns, source = ", ".join(inputs.rows[key].columns) or "none", inputs.sources[key]
    if not prompts[0].content:
        yield f"{key}: no prompts, so the environment or agent makes them. Columns: {columns}."
        return
    lengths, share = [len(prompt.ids) for prompt in spaced_prompts(prompts)], ""
    among = f" (among {len(lengths)} of them)" * (len(lengths) < len(prompts))
    if source.split == TRAIN and source.name is not None:
        config = inputs.config
        part = source.weight / sum(each.weight for each in config.training_sources)
        passes = part * config.steps * config.rollout.prompts / len(prompts)
        share = f" It gives {part:.0%} of the prompts. Passes over it: {passes:.3g}."
    yield (
        f"{key}: {_counted(len(prompts), 'prompt')} of {min(lengths):,} to {max(lengths):,} tokens, with a median "
        f"of {median(lengths):,.0f}{among}. Other columns: {columns}.{share}"
    )
    if sizes := inputs.rows[key].image_sizes:
        yield _describe_images(key, list(sizes.values()), inputs.processor)


def _describe_demonstration(inputs: Inputs, key: str, prompt: Prompt) -> str:
    detokenize, texts = Detokenizer(inputs.tokenizer), []
    for t in prompt.demonstration:
        text, mask = t.prompt or "", t.action_mask or [True] * t.completion_length
        for is_trained, pairs in groupby(zip(mask, t.completion_ids, strict=True), lambda pair: pair[0]):
            part = detokenize.continuation([token for _, token in pairs])
            text += f"[[{part}]]" if is_trained else part
        texts.append(_quoted(text))
    return f"Row {prompt.row} of {key}, with the trained tokens in [[ ]]:\n" + "\n\n".join(texts)


def _quoted(text: str) -> str:
    text = text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} [...] {text[-_SHOWN // 2 :]}"
    return indent(text, "  | ", lambda _: True)


def _check_layers(config: Config, policy: ModelSpec) -> None:
    """Of what `train` refuses once it has run the model, that which shows without weights."""
    if config.parallel.context > 1 and policy.state_elements:
        raise UserError("parallel.context splits attention only, and model.name has recurrent layers. Set it to 1.")
    if config.objective.routing_replay and policy.is_dense:
        raise UserError(
            "objective.routing_replay cannot work, as model.name is not a mixture of experts. Set it to false."
        )


def describe_step(config: Config) -> str:
    rollout, update = config.rollout, config.update
    updates = _counted(update.minibatches * update.epochs, "update")
    if update.minibatches > 1 or update.epochs > 1:
        batches = "" if update.minibatches == 1 else f" of {update.minibatches:,} mini-batches"
        updates += f" ({_counted(update.epochs, 'epoch')}{batches})"
    if rollout.engine == "replay":
        return f"Each step reads its completions from {rollout.path}, and makes {updates}."
    if config.objective.is_supervised:
        return f"Each step takes {_counted(rollout.prompts, 'demonstration')}, and makes {updates}."
    return (
        f"Each step draws {_counted(rollout.prompts, 'prompt')} x {rollout.group_size:,} = "
        f"{_counted(rollout.prompts * rollout.group_size, 'completion')} of up to "
        f"{_counted(config.sampling.max_new_tokens, 'token')}, and makes {updates}."
    )


def _describe_images(key: str, sizes: list[tuple[int, int]], processor: Any) -> str:
    def described(size: tuple[int, int]) -> str:
        return f"{size[0]:,} x {size[1]:,} pixels"

    ordered = sorted(sizes, key=lambda size: (math.prod(size), size))
    shown = " to ".join(map(described, dict.fromkeys((ordered[0], ordered[-1]))))
    return (
        f"{key}: {_counted(len(sizes), 'different image')} of {shown}, and all can be read. "
        f"{type(processor).__name__} turns them into tokens, and data.processor_kwargs can change how many."
    )


def _describe_memory(memory: MemoryEstimate, ranks: int, free: int, gpu_bytes: int | None) -> str:
    def listed(parts: dict[str, int]) -> str:
        return ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items() if size >= 2**16)

    room = f"{gigabytes(free)} is free"
    if gpu_bytes is not None:
        is_safe = memory.minimum + memory.runtime <= USABLE_SHARE * gpu_bytes
        verdict = "fits" if is_safe else "may just fit" if memory.minimum <= free else "does not fit"
        room = f"it {verdict} a GPU of {gigabytes(gpu_bytes)}"
    lines = [
        f"Memory: about {gigabytes(memory.peak)} at the peak{f' on each of {ranks} ranks' * (ranks > 1)}, and {room}.",
        listed(memory.parts),
        f"Micro-batches have up to {memory.micro_batch_tokens:,} tokens, "
        f"{'with' if memory.checkpointing else 'without'} activation checkpointing.",
    ]
    if host := listed(memory.host):
        lines.append(f"In host memory: {host}.")
    if memory.flat_supports > 2 * (memory.persistent | memory.host)["supports"] + 2**27:
        lines.append(
            f"A model with flatter distributions has larger supports: up to {gigabytes(memory.flat_supports)} of host "
            "memory. sampling.top_k bounds them."
        )
    return "\n  ".join(lines)


def _describe_run(config: Config, prompts: Sequence[Prompt] | None) -> str:
    updates = _counted(config.steps * config.update.minibatches * config.update.epochs, "update")
    passes = f" Passes over the data: {config.steps * config.rollout.prompts / len(prompts):.3g}." if prompts else ""
    return f"The run has {_counted(config.steps, 'step')} and {updates}.{passes}"


def _try_rewards(inputs: Inputs, source: Source, prompt: Prompt, context: int | None) -> Iterator[str]:
    """Shows one prompt, and scores replies to it that are made up."""
    key, detokenize, answer = source.key, Detokenizer(inputs.tokenizer), _answer(source.rewards, prompt)
    replies = [*([answer, rf"\boxed{{{answer}}}"] if answer else []), _NO_ANSWER]
    dummies = (_dummy_trajectory(inputs, source.split, prompt, reply, context) for reply in replies)
    first = next(dummies)  # each is scored before the next is played, which may reuse its environment
    shown, images, note = detokenize(first.prompt_ids), first.images, ""
    if images:
        words = len(inputs.tokenizer.encode(shown := images.text, add_special_tokens=False)) - len(images.images)
        note = f" (with {images.length - words:,} tokens for its {_counted(len(images.images), 'image')})"
    if first.episode is None or first.episode.turns:
        yield f"Row {prompt.row} of {key}, as the model reads it{note}:\n{_quoted(shown)}"
    if inputs.config.distills and not source.rewards:
        return

    lines = ["Rewards for made-up replies to it:"]
    totals: list[float | None] = []
    for reply, dummy in zip(replies, chain([first], dummies), strict=True):
        # As a whole group, for a reward that compares its completions.
        size, instances = inputs.config.rollout.group_size, inputs.episodes.instances if inputs.episodes else []
        scores = compute_rewards(
            inputs.rewards[key], [prompt] * size, [dummy] * size, detokenize, (inputs.config.seed,), 0, instances * size
        )
        totals.append(fmean(given) if (given := [x for x in scores.totals if x is not None]) else None)
        if answer and len(totals) == 2 and (totals[1] or 0) <= (totals[0] or 0):
            continue  # the box is shown only where a reward needs it
        means = {name.removeprefix("reward/").removesuffix("/mean"): x for name, x in scores.metrics.items()}
        each = [
            f"{name} {_number(x)}"
            for name, x in means.items()
            if not name.endswith(("timeouts", "crashes", "failures", "retries"))
        ]
        lines.append(f"  {brief(reply, 70)}: {_number(totals[-1])} ({', '.join(each)})")
        if dummy.episode and len(dummy.episode.messages) > 1:
            lines.append(f"    The environment answers: {brief(dummy.episode.messages[1].get('content'), 200)}")
    if all(total is None for total in totals):
        lines.append("  None of them is scored. If real replies get no reward either, the run learns nothing.")
    yield "\n".join(lines)


def _answer(specs: Sequence[RewardConfig], prompt: Prompt) -> str:
    """The row's right answer, from where the rewards read it or else from where it usually is."""
    named = [spec.columns[name] for spec in specs for name in _ANSWERS if name in spec.columns]
    fields = (field_at(prompt.columns, path) for path in (*named, *_ANSWERS, "reward_model.ground_truth"))
    answer = next((field for field in fields if field is not None), "")
    return str(answer[0] if isinstance(answer, list | tuple) and answer else answer).strip()


def _dummy_trajectory(inputs: Inputs, split: str, prompt: Prompt, reply: str, context: int | None) -> Trajectory:
    """The trajectory of a model that says `reply` at every turn."""
    ids = tuple(inputs.tokenizer.encode(reply, add_special_tokens=False)) or (0,)
    turn = Trajectory(0, prompt.ids, ids, sampler_logprobs=(0.0,) * len(ids), completion=reply, images=prompt.images)
    if inputs.episodes is None:
        return turn
    detokenize = Detokenizer(inputs.tokenizer)
    limits = EpisodeLimits(inputs.sampling[split].max_new_tokens, context, frozenset())
    turns = inputs.episodes.run({0: prompt}, 1, limits, (inputs.config.seed,), 0, detokenize)
    episode = run_turns(turns, answering(lambda _: [turn]), Mesh())[0]
    return replace(episode, completion=detokenize(episode.completion_ids))


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"
