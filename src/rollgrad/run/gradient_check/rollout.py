"""The small rollout that is checked: a few of the run's own completions, cut short, and some random ones."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from random import Random

from rollgrad.config.sources import TRAIN
from rollgrad.models import LanguageModel
from rollgrad.preflight.inputs import Inputs
from rollgrad.records import Rollout, RoutedExperts, Trajectory, by_group
from rollgrad.rollouts.demonstrations import demonstrations
from rollgrad.run.assembly import build_generators, build_stream

# Three prompts, so that one micro-batch packs two and another adds to its gradient. The lengths keep one sequence's
# float32 activations small beside the weights, and still cross a block of 128 tokens in the attention kernels.
PROMPTS, GROUP_SIZE, PROMPT_TOKENS, NEW_TOKENS = 3, 2, 120, 24
_RANDOM_TOKENS = 3


def sample(inputs: Inputs, policy: LanguageModel, seed: int) -> list[Trajectory]:
    """A few completions from the engine, the replayed file or the data. No reward is called."""
    if replay := inputs.replay:
        replay.check_fits(policy.profile.vocab_size, policy.context_length)
        first = next(filter(None, (replay.rollout(step).trajectories for step in range(1, replay.last_step + 1))))
        # Their log-probs are those of other weights.
        return [replace(t, sampler_logprobs=None) for group in by_group(first)[:PROMPTS] for t in group[:GROUP_SIZE]]
    prompts = inputs.prompts(policy.context_length)
    stream = build_stream(inputs.config.model_copy(update={"seed": seed}), prompts[TRAIN])
    chosen = stream.prompts(stream.draw({}, PROMPTS)[0])
    if inputs.config.objective.is_supervised:
        return [group[0] for group in by_group(demonstrations(chosen))]
    with ExitStack() as resources:
        return build_generators(inputs, policy, prompts, resources)[TRAIN].start(chosen, GROUP_SIZE, (seed,), 0, 0)()


def small_rollout(sampled: Sequence[Trajectory], vocab_size: int, seed: int) -> Rollout:
    """Cuts the samples short, adds random tokens as one more completion of each prompt, and draws the rewards.

    A model that is sure of all its own tokens has next to no gradient on them. On the random ones it has.
    """
    random, trajectories, branches = Random(seed), [], any(t.episode_id is not None for t in sampled)
    ordinary_ids = range(vocab_size // 4, vocab_size - vocab_size // 4)  # special ones lie at either end
    for group in by_group(map(_cut, sampled)):
        length = min(_RANDOM_TOKENS, max(len(t.completion_ids) for t in group) or 1)  # so that it fits the context
        ids = tuple(random.choices(ordinary_ids, k=length))
        trajectories += [*group, Trajectory(group[0].group, group[0].prompt_ids, ids, images=group[0].images)]
        if branches:  # with a completion that leaves another halfway, they are packed as a tree
            own = group[0].completion_ids
            forked = (own[: len(own) // 2] + ids)[: max(len(own), length)]
            trajectories.append(replace(trajectories[-1], completion_ids=forked, episode_id=0))
    # As `stop`, since objective.train_truncated=false would leave out all that the check has cut.
    return Rollout(1, tuple(replace(t, reward=random.random(), finish="stop") for t in trajectories))


def _cut(t: Trajectory) -> Trajectory:
    kept = min(len(t.completion_ids), NEW_TOKENS)
    prompt_ids = t.prompt_ids if t.images else t.prompt_ids[-PROMPT_TOKENS:]  # the tokens of an image cannot be cut
    logprobs = t.sampler_logprobs if prompt_ids == t.prompt_ids else None  # else they are of another prompt
    rows = slice(len(t.prompt_ids) - len(prompt_ids), len(t.prompt_ids) + kept)
    return replace(
        t,
        token_rewards=None,
        episode_id=None,
        routed_experts=t.routed_experts and RoutedExperts(t.routed_experts.ids[rows]),
        prompt_ids=prompt_ids,
        completion_ids=t.completion_ids[:kept],
        sampler_logprobs=logprobs and logprobs[:kept],
        support=t.support and t.support.select(range(kept)),
        action_mask=t.action_mask and t.action_mask[:kept],
    )
