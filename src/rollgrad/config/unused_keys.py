"""Finds the keys that are set and have no effect, given the other keys."""

from collections.abc import Iterator

from rollgrad.config.schema import Config
from rollgrad.config.section import Section


def unused_keys(config: Config) -> Iterator[str]:
    """A warning for each. They are no errors, as one file may serve a sweep in which only some runs use them."""
    objective, rollout = config.objective, config.rollout
    surrogate = f"with objective.surrogate={objective.surrogate}"
    no_turn_rewards = rollout.engine != "replay" and not (config.environment.function or objective.advantage.function)
    is_sft, is_mixture = objective.is_supervised, type(config.data.train) is dict
    reads_data = is_sft and rollout.engine != "replay"
    # When keys have no effect, why, and their section, its name and theirs.
    rules: list[tuple[bool, str, Section, str, str]] = [
        (objective.surrogate not in ("clip", "dppo"), surrogate, objective, "objective", "clip_low"),
        (objective.surrogate in ("sapo", "sft"), surrogate, objective, "objective", "clip_high"),
        (is_sft, "in SFT", objective, "objective", "ratio simko"),
        (is_sft, "in SFT", objective.advantage, "objective.advantage", "baseline scale per_reward function"),
        (reads_data, "in SFT", objective, "objective", "correction routing_replay"),
        (reads_data, "in SFT", rollout, "rollout", "group_size max_staleness precision resample curriculum"),
        (reads_data and not config.has_held_out, "in SFT without data.eval", config, "", "rewards"),
        (not is_sft, "without algorithm=sft", config.data, "data", "completion_column"),
        (config.update.optimizer == "sgd", "with optimizer=sgd", config.update, "update", "betas"),
        (rollout.engine == "replay", "with engine=replay", config, "", "passes"),
        (objective.advantage.uses_critic, "with baseline=gae", objective.advantage, "objective.advantage", "scale"),
        (no_turn_rewards, "without an environment's step rewards", objective.advantage, "objective.advantage", "level"),
        (not objective.anchors, "without objective.anchors", objective.views, "objective.views", "kl_policy kl_anchor"),
        (config.data.prompt_template is not None, "with data.prompt_template", config.data, "data", "prompt_column"),
        (not config.has_held_out, "without data.eval", config.eval, "eval", "samples k threshold sampling"),
        (
            not (is_mixture or config.data.eval is None or config.evaluates),
            "without rewards",
            config.data,
            "data",
            "eval",
        ),
        (config.checkpoint.every is None, "with checkpoint.every=null", config.checkpoint, "checkpoint", "keep"),
        (
            rollout.engine == "replay",
            "with engine=replay",
            rollout,
            "rollout",
            "max_staleness precision resample curriculum",
        ),
        (rollout.vllm.transfer != "nccl", "without transfer=nccl", rollout.vllm, "rollout.vllm", "nccl_host"),
    ]
    for name, anchor in objective.anchors.items():
        prefix = f"objective.anchors.{name}"
        rules.append((anchor.target is None, "without `target`", anchor, prefix, "horizon"))
        # `exact` still decides how the KL is logged.
        is_k1 = anchor.placement == "reward" and anchor.estimator != "exact"
        rules.append((is_k1, "with placement=reward", anchor, prefix, "estimator"))
    for name, source in config.data.eval.items() if type(config.data.eval) is dict else ():
        rules.append((True, "in a held-out set", source, f"data.eval.{name}", "weight"))
    if config.checkpoint.best and config.evaluates and config.eval.every is None:
        yield "checkpoint.best has only the last step to choose from. Set eval.every."
    if config.distills and config.training_rewards and not (is_sft or config.learns_from_rewards):
        yield "With groups of one, rewards are only logged. Raise rollout.group_size, or move them to eval.rewards."
    for name in {"test", "eval", "validation"} & config.data.train.keys() if is_mixture else ():
        yield f"data.train.{name} is a source of the mixture, and is trained on. Held-out data goes in data.eval."
    if config.model.lora and config.model.lora.options.get("lora_dropout"):
        yield "LoRA's lora_dropout has no effect: all dropout is off, so that the sampler and the trainer agree."
    for applies, reason, section, prefix, names in rules:
        for name in section.changed(*names.split()) if applies else ():
            if name in section.model_fields_set:  # and not by the preset
                yield f"{prefix}.{name} has no effect {reason}. Remove it.".lstrip(".")
