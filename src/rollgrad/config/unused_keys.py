"""Finds the keys that are set and have no effect, given the other keys."""

from collections.abc import Iterator

from rollgrad.config.schema import Config
from rollgrad.config.section import Section


def unused_keys(config: Config) -> Iterator[str]:
    """A warning for each. They are no errors, as one file may serve a sweep in which only some runs use them."""
    objective, rollout = config.objective, config.rollout
    surrogate = f"with objective.surrogate={objective.surrogate}"
    no_turn_rewards = rollout.engine != "replay" and not (config.environment.function or objective.advantage.function)
    # When keys have no effect, why, and their section, its name and theirs.
    rules: list[tuple[bool, str, Section, str, str]] = [
        (objective.surrogate != "clip", surrogate, objective, "objective", "clip_low"),
        (objective.surrogate == "sapo", surrogate, objective, "objective", "clip_high"),
        (objective.advantage.uses_critic, "with baseline=gae", objective.advantage, "objective.advantage", "scale"),
        (no_turn_rewards, "without an environment's step rewards", objective.advantage, "objective.advantage", "level"),
        (not objective.anchors, "without objective.anchors", objective.views, "objective.views", "kl_policy kl_anchor"),
        (config.data.prompt_template is not None, "with data.prompt_template", config.data, "data", "prompt_column"),
        (not config.has_held_out, "without data.eval", config.eval, "eval", "samples k threshold sampling"),
        (config.data.eval is not None and not config.evaluates, "without rewards", config.data, "data", "eval"),
        (config.checkpoint.every is None, "with checkpoint.every=null", config.checkpoint, "checkpoint", "keep"),
        (rollout.engine == "replay", "with engine=replay", rollout, "rollout", "max_staleness precision resample"),
        (rollout.vllm.transfer != "nccl", "without transfer=nccl", rollout.vllm, "rollout.vllm", "nccl_host"),
    ]
    for name, anchor in objective.anchors.items():
        prefix = f"objective.anchors.{name}"
        rules.append((anchor.target is None, "without `target`", anchor, prefix, "horizon"))
        # `exact` still decides how the KL is logged.
        is_k1 = anchor.placement == "reward" and anchor.estimator != "exact"
        rules.append((is_k1, "with placement=reward", anchor, prefix, "estimator"))
    for applies, reason, section, prefix, names in rules:
        for name in section.changed(*names.split()) if applies else ():
            if name in section.model_fields_set:  # and not by the preset
                yield f"{prefix}.{name} has no effect {reason}. Remove it."
