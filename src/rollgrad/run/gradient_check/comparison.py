"""One comparison: builds the run's models, samples, runs both sides, and measures how far apart they are."""

import gc
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rollgrad import fast_paths
from rollgrad.config import Config
from rollgrad.errors import UserError
from rollgrad.learner import Learner
from rollgrad.learner.loss import Loss
from rollgrad.models import LanguageModel
from rollgrad.models.patches.fusion import Fusion
from rollgrad.preflight.inputs import Inputs
from rollgrad.records import Trajectory
from rollgrad.run.assembly import build_learner, build_placement, build_policy
from rollgrad.run.gradient_check.fast import FastPass, fast_pass, take_gradient, trained_weights
from rollgrad.run.gradient_check.plain import Outputs, PlainModels
from rollgrad.run.gradient_check.rollout import sample, small_rollout
from rollgrad.run.gradient_check.routing import Routing

CHECKPOINTING = "activation_checkpointing"

# An error up to this always passes: float32 leaves 2e-4 in the worst tensor of SmolLM2-135M.
_TOLERANCE = 1e-3
# Above that, an error may be this many times the noise: what rounding does to the plain side.
_TIMES_NOISE = 4
# A tensor's error is relative to its own gradient, or to this share of an average one: some are 0 but for rounding.
_SMALL_GRADIENT = 1e-2


@dataclass(frozen=True)
class Difference:
    error: float
    tolerance: float
    where: str = ""

    @property
    def excess(self) -> float:
        """The error in units of the tolerance."""
        return self.error / self.tolerance if math.isfinite(self.error + self.tolerance) else math.inf


@dataclass(frozen=True)
class Comparison:
    gradient: Difference  # relative, in the norm over all trained weights
    tensor: Difference  # the same for the tensor that is furthest out
    outputs: Difference  # the largest in any per-token number; relative for numbers above 1
    sampler: Difference | None  # the mean in its log-probs. None under replay
    inexact_sampler: str | None  # why the sampler is not meant to be exact
    paths: tuple[str, ...]  # those that ran
    completions: int
    tokens: int
    micro_batches: int
    is_repeat: bool = False  # on another rollout, after a narrow miss

    @property
    def excess(self) -> float:
        judged = (self.gradient, self.tensor, self.outputs, None if self.inexact_sampler else self.sampler)
        return max(difference.excess for difference in judged if difference)

    @property
    def passes(self) -> bool:
        return self.excess <= 1


def compare(config: Config, inputs: Inputs) -> Comparison:
    """Loads the models anew, since each keeps the paths that its probe chose."""
    gc.collect()  # the last comparison's models
    with ExitStack() as resources:
        placement = build_placement(config)
        policy = build_policy(config.model, placement, config.seed, resources, inputs.processor)
        learner = build_learner(config, Loss(config.objective, config.log.top_k), policy, placement, inputs.tokenizer)
        if router_loss := learner.routing.loss:  # so that it weighs as much as the other terms
            learner.routing = replace(learner.routing, loss=replace(router_loss, coef=1.0))
        _perturb(trained_weights(learner).values(), config.seed)
        return _compare(config, inputs, learner)


@torch.no_grad()
def _perturb(weights: Iterable[Tensor], seed: int) -> None:
    """Stands in for some training. At the start, LoRA's B, a value head and the KL to the start pass no gradient on."""
    torch.manual_seed(seed)
    for weight in weights:
        size = _norm(weight.nan_to_num(0, 0, 0)) / math.sqrt(weight.numel() or 1)
        weight.add_(torch.randn_like(weight), alpha=0.01 * size or 0.005)


def _compare(config: Config, inputs: Inputs, learner: Learner) -> Comparison:
    policy, critic = learner.policy, learner.critic and learner.critic.model
    models = [policy, *([critic] if critic else []), *(anchor.model for anchor in learner.anchors)]
    routing = Routing(model.hf_model for model in models)
    fast_paths.used.clear()  # of what the probes tried
    sampled = sample(inputs, policy, config.seed)
    rollout = small_rollout(sampled, policy.profile.vocab_size, config.seed)
    with routing.applied(replay=False):
        fast, gradient = fast_pass(learner, rollout)
    paths = _paths(models, fast)

    with routing.applied(replay=True):
        outputs, fast_outputs = PlainModels(learner, noisy=False).backward(fast)
    overall, by_tensor = _gradient_errors(learner, gradient, is_reference=False)
    by_output = _output_errors(fast_outputs, outputs)
    del gradient  # the host holds one at a time
    reference = take_gradient(learner)

    overall_noise, tensor_noise, output_noise = 0.0, dict[str, float](), 0.0
    if max(overall, *by_tensor.values(), *by_output.values()) > _TOLERANCE:
        with routing.applied(replay=True):
            noisy_outputs, _ = PlainModels(learner, noisy=True).backward(fast)
        overall_noise, tensor_noise = _gradient_errors(learner, reference, is_reference=True)
        output_noise = max(_output_errors(noisy_outputs, outputs).values())

    def worst(errors: Mapping[str, float], noise: Mapping[str, float], least_noise: float) -> Difference:
        each = (Difference(x, _tolerance(max(noise.get(name, 0), least_noise)), name) for name, x in errors.items())
        return max(each, key=lambda difference: difference.excess)

    return Comparison(
        gradient=Difference(overall, _tolerance(overall_noise)),
        # One tensor's noise is measured from few numbers, and may be small by chance.
        tensor=worst(by_tensor, tensor_noise, 2 * overall_noise),
        outputs=worst(by_output, {}, output_noise),
        sampler=_sampler_difference(learner, [t for t in sampled if t.sampler_logprobs and t.actions]),
        inexact_sampler=_why_inexact(config, policy, sampled),
        paths=paths,
        completions=len(fast.batch.trained),
        tokens=fast.batch.tokens,
        micro_batches=len(fast.micro_batches),
    )


def _paths(models: Sequence[LanguageModel], fast: FastPass) -> tuple[str, ...]:
    shortest = min(trajectory.length for trajectory in fast.batch.trajectories)
    chosen = {
        "tiled_head": any(model.head for model in models),
        "packing": any(model.can_pack(shortest) for model in models),
        "fused_layers": any(model.fusion != Fusion() for model in models),
        CHECKPOINTING: models[0].checkpointing or any(micro.checkpointing for micro in fast.micro_batches),
    }
    return tuple(path for path in (*fast_paths.FAST_PATHS, CHECKPOINTING) if chosen.get(path, path in fast_paths.used))


def _tolerance(noise: float) -> float:
    return max(_TIMES_NOISE * noise, _TOLERANCE)


def _gradient_errors(
    learner: Learner, held: Mapping[str, Tensor], is_reference: bool
) -> tuple[float, dict[str, float]]:
    """The relative error between the gradient in the weights and one held on the host: overall, and by tensor."""
    weights, errors, norms = trained_weights(learner), {}, {}
    for name, weight in weights.items():
        own, other = torch.zeros_like(weight) if weight.grad is None else weight.grad, held[name].to(weight.device)
        errors[name], norms[name] = _norm(own - other), _norm(other if is_reference else own)
    total = math.hypot(*norms.values())
    if not 0 < total < math.inf:
        raise UserError(
            f"Plain autograd gives a gradient that is {'not finite' if total else '0'}, so there is nothing to compare "
            "with. Check the model's weights, objective.correction, and any loss term of your own."
        )
    floor = _SMALL_GRADIENT * total / math.sqrt(sum(weight.numel() for weight in weights.values()))
    by_tensor = {
        name: x / max(norms[name], floor * math.sqrt(weights[name].numel() or 1)) for name, x in errors.items()
    }
    return math.hypot(*errors.values()) / total, by_tensor


def _norm(tensor: Tensor) -> float:
    """Infinite if there is a NaN. Row by row first: one float32 sum over a whole embedding loses digits on a CPU."""
    norm = float(torch.atleast_1d(tensor).norm(dim=-1).double().norm())
    return math.inf if math.isnan(norm) else norm


def _output_errors(outputs: Outputs, reference: Outputs) -> dict[str, float]:
    errors = {}
    for name in reference:
        own, expected = (torch.cat(side[name]).flatten().double() for side in (outputs, reference))
        error = ((own - expected).abs() / expected.abs().clamp(min=1)).where(own != expected, 0)
        errors[name] = max(error.nan_to_num(math.inf, math.inf).tolist(), default=0.0)
    return errors


def _sampler_difference(learner: Learner, sampled: Sequence[Trajectory]) -> Difference | None:
    if not sampled:
        return None

    def logprobs(noisy: bool) -> Tensor:
        return torch.cat([PlainModels(learner, noisy).sampled_logprobs(trajectory) for trajectory in sampled])

    reported = torch.tensor([t.sampler_logprobs[index] for t in sampled if t.sampler_logprobs for index in t.actions])
    reference = logprobs(noisy=False)
    difference = Difference(float((reported - reference).abs().mean()), _TOLERANCE)
    if difference.excess <= 1:
        return difference
    return replace(difference, tolerance=_tolerance(float((logprobs(noisy=True) - reference).abs().mean())))


def _why_inexact(config: Config, policy: LanguageModel, sampled: Sequence[Trajectory]) -> str | None:
    if config.rollout.precision is not None:
        return f"rollout.precision={config.rollout.precision} rounds its weights"
    if policy.packable_length is not None and max(t.length for t in sampled) > policy.packable_length:
        return "at this length the model's own cache differs from its forward"
    return None
