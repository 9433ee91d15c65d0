"""One architecture's check: a step of `rollgrad.Trainer` against the model's own forward and plain autograd."""

import copy
import logging
import re
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

import rollgrad
from census.shrink import auto_class, tiny_model, tiny_tokenizer
from census.sizes import VOCABULARY, WINDOW
from rollgrad.records import Trajectory

Status = Literal["fast path", "plain path", "refused", "wrong", "crashed", "does not shrink"]

TOLERANCE = 1e-4  # of a log-prob, and of the gradient relative to its norm
ROUNDING_FACTOR = 4  # an error may also be this many times that of the model's own float32 pass

# One prompt is shorter than a convolution, one has completions that outgrow the window, and one is past it.
_PROMPT_LENGTHS = (2, WINDOW - 2, WINDOW + 5)
_GROUP_SIZE = 3
_LR = 1024.0  # so large that rounding the weights loses nothing of the gradient


@dataclass(frozen=True)
class Result:
    status: Status
    reason: str = ""
    logprob_error: float | None = None
    gradient_error: float | None = None
    traceback: str = field(default="", repr=False)

    @property
    def failed(self) -> bool:
        return self.status in ("wrong", "crashed")


@dataclass(frozen=True)
class _Numbers:
    logprobs: Tensor  # [tokens] of all completions
    gradients: dict[str, Tensor]

    def errors(self, exact: "_Numbers") -> tuple[float, float]:
        """The largest error of a log-prob, and the relative error of the whole gradient."""
        ours, theirs = (torch.cat([x.gradients[name].flatten() for name in exact.gradients]) for x in (self, exact))
        return (self.logprobs - exact.logprobs).abs().max().item(), ((ours - theirs).norm() / theirs.norm()).item()


@dataclass(frozen=True)
class _Step:
    trajectories: Sequence[Trajectory]
    numbers: _Numbers  # the sampler's log-probs, and the gradient that the saved weights show
    is_fast: bool
    fallbacks: list[str]


def check(model_type: str) -> Result:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "model")
        try:
            tiny_model(model_type).save_pretrained(folder)
            model = _load(auto_class(model_type), folder)
            _own_numbers(model, [Trajectory(0, tuple(range(5, 5 + WINDOW)), (7, 8))])
        except Exception as error:
            return _failure("does not shrink", error)
        try:
            return _compare(model, folder)
        except rollgrad.UserError as error:
            return Result("refused", _first_line(error).replace(str(folder), "the folder"))
        except Exception as error:
            return _failure("crashed", error)


def _compare(model: Any, folder: Path) -> Result:
    step = _train(model, folder, checkpointing=False)
    steps, notes = {"": step}, list(step.fallbacks)
    try:
        steps[" with activation checkpointing"] = _train(model, folder, checkpointing=True)
    except rollgrad.UserError as error:
        if "activation_checkpointing" not in str(error):
            raise
        notes.append("activation checkpointing is refused")

    exact, worst = _exact_numbers(model, step.trajectories), (0.0, 0.0)
    for setting, each in steps.items():
        if [t.completion_ids for t in each.trajectories] != [t.completion_ids for t in step.trajectories]:
            return Result("wrong", f"other tokens are sampled{setting}")
        errors, limits = each.numbers.errors(exact), [TOLERANCE, TOLERANCE]
        if not all(error <= TOLERANCE for error in errors):
            rounding = _own_numbers(model, step.trajectories).errors(exact)
            limits = [max(TOLERANCE, ROUNDING_FACTOR * error) for error in rounding]
        for what, found, limit in zip(("a sampler's log-prob", "the gradient"), errors, limits, strict=True):
            if not found <= limit:
                path = "fast" if each.is_fast else "plain"
                return Result("wrong", f"{what} is off by {found:.1e} on the {path} path{setting}", *errors)
        worst = (max(worst[0], errors[0]), max(worst[1], errors[1]))
    return Result("fast path" if step.is_fast else "plain path", "; ".join(notes), *worst)


def _train(before: Any, folder: Path, *, checkpointing: bool) -> _Step:
    """Samples from the model in `folder`, takes a step of SGD, and reads the gradient from the saved model."""
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, VOCABULARY // 2, (n,), generator=generator).tolist() for n in _PROMPT_LENGTHS]
    keys = {
        "model": {"name": str(folder), "dtype": "float32", "device": "cpu", "activation_checkpointing": checkpointing},
        "data": [" ".join(map(str, prompt)) for prompt in prompts],
        "rewards": [_rank_in_group],
        "sampling": {"max_new_tokens": 10, "stop": list(range(4, VOCABULARY, 8))},  # so that lengths differ
        "rollout": {"prompts": len(prompts), "group_size": _GROUP_SIZE},
        "objective": {"advantage": {"scale": "none"}},
        "update": {"optimizer": "sgd", "lr": _LR, "max_grad_norm": None},
    }
    with _warnings() as records, rollgrad.Trainer(keys, tokenizer=tiny_tokenizer()) as trainer:
        rollout = trainer.collect()
        trainer.update(trainer.score(rollout))
        trainer.save(trained := folder.with_name("trained"))
        is_fast = trainer._policy.layout == "packed" and trainer._policy.head is not None
    after = dict(_load(type(before), trained).named_parameters())
    gradients = {name: (weight.double() - after[name]).detach() / _LR for name, weight in before.named_parameters()}
    logprobs = torch.tensor([x for t in rollout.trajectories for x in t.sampler_logprobs or ()], dtype=torch.float64)
    reasons = [re.search(r"takes a plain path, as (.*): ", record.getMessage()) for record in records]
    fallbacks = list(dict.fromkeys(reason[1] for reason in reasons if reason))
    return _Step(rollout.trajectories, _Numbers(logprobs, gradients), is_fast, fallbacks)


def _rank_in_group(completions: list[str], **_: Any) -> list[float]:
    """Squared, so that no advantage is 0."""
    return [float(index % _GROUP_SIZE) ** 2 for index in range(len(completions))]


def _exact_numbers(model: Any, trajectories: Sequence[Trajectory]) -> _Numbers:
    try:
        return _own_numbers(copy.deepcopy(model).double(), trajectories)
    except (RuntimeError, ValueError, TypeError):  # its code mixes in float32 tensors
        return _own_numbers(model, trajectories)


def _own_numbers(model: Any, trajectories: Sequence[Trajectory]) -> _Numbers:
    """The on-policy GRPO gradient by plain autograd, with one call of the model's forward for each sequence."""
    model.zero_grad()
    logprobs, tokens = [], sum(len(t.completion_ids) for t in trajectories)
    for trajectory in trajectories:
        ids, start = torch.tensor([trajectory.prompt_ids + trajectory.completion_ids]), len(trajectory.prompt_ids)
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, start - 1 : -1]
        logprob = logits.double().log_softmax(-1).gather(1, ids[0, start:, None])[:, 0]
        if logprob.isnan().any():
            raise ValueError("its own forward gives NaN")
        rewards = [other.reward or 0.0 for other in trajectories if other.group == trajectory.group]
        advantage = (trajectory.reward or 0.0) - sum(rewards) / len(rewards)
        (-advantage * logprob.sum() / tokens).backward()
        logprobs.append(logprob.detach())
    gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in model.named_parameters()}
    return _Numbers(torch.cat(logprobs), gradients)


def _load(model_class: Any, folder: Path) -> Any:
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return model_class.from_pretrained(folder, dtype=torch.float32, **options)


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("rollgrad"), BufferingHandler(capacity=10**6)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _failure(status: Status, error: Exception) -> Result:
    reason = f"{type(error).__name__}: {_first_line(error)}"
    return Result(status, reason, traceback="".join(traceback.format_exception(error)))


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
