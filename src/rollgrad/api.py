"""The Python interface. Each function takes a YAML file, a recipe's name or a mapping, and keys that override it."""

import logging
import os
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any, Literal, Unpack

from rollgrad.config import Config, RawConfig, parse_keywords
from rollgrad.config.keywords import Keywords
from rollgrad.config.shorthand import ALIASES
from rollgrad.monitoring.progress import Progress
from rollgrad.preflight.checks import check_for_evaluation, check_for_training, checked_samples_file
from rollgrad.recipes import RECIPES, Source, configure, configure_evaluation
from rollgrad.run import export as exporting
from rollgrad.run import loop, trainer
from rollgrad.run.assembly import build_mesh

log = logging.getLogger(__name__)

Step = int | Literal["best", "last"] | None

_LOOP_KEYS = (  # those that only `train` acts on
    *("out", "checkpoint.every", "checkpoint.keep", "rollout.save", "eval.every", "eval.save"),
    *("log.samples", "log.tensorboard", "log.wandb", "checkpoint.best", "callbacks", "branch_from"),
)


def train(config: Source = None, /, *, progress: bool = True, **keys: Unpack[Keywords]) -> loop.Result:
    """Trains, and writes the run's folder. On a folder that holds part of the same run, it resumes.

    Keys are those of docs/configuration.md. `model` may also be a loaded model, with `tokenizer` beside it; `data` a
    list or a `datasets` object; and wherever a function is named, the function itself will do. `peft_config` is
    `model.lora`.

        result = rollgrad.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", data=rows, rewards=[score], steps=20)
    """
    resolved = configure(config, _overrides(keys))
    check_for_training(resolved)
    return loop.run(resolved, show_progress=progress)


def evaluate(
    config: Source = None,
    /,
    *,
    save: str | os.PathLike[str] | None = None,
    progress: bool = False,
    step: Step = None,
    **keys: Unpack[Keywords],
) -> dict[str, Any]:
    """Scores `model.name` on `data.eval`: pass@k for each of `eval.k`, and the mean reward.

    `config` may also be a run's folder, with the `step` to evaluate. `save` is a file for the samples. A loaded model
    is left exactly as it was.
    """
    resolved = configure_evaluation(config, _overrides(keys), step)
    check_for_evaluation(resolved)
    file = checked_samples_file(save)
    display = Progress(0, enabled=progress and build_mesh(resolved).is_rank_zero)
    with display.shown():
        display.set_status("Evaluating")
        result = trainer.evaluate_model(resolved, file)
        display.evaluation("Result", result)
    return result


def export(
    run: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    step: Step = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    adapter: bool = False,
) -> dict[str, Any]:
    """Writes a step of a run as a model to serve: by default its last, merged, in its source checkpoint's dtype.

    Returns the step, the dtype, and how far rounding and training have each moved the log-probs.
    """
    return exporting.export(Path(run), Path(folder), step, dtype and str(dtype).removeprefix("torch."), adapter=adapter)


class Trainer(trainer.Trainer):
    """The steps of `train`, for a loop of your own. It takes the same arguments, and writes nothing by itself.

    with rollgrad.Trainer("quickstart") as trainer:
        for _ in range(trainer.config.steps):
            metrics = trainer.update(trainer.score(trainer.collect()))
    """

    def __init__(self, config: Source = None, /, **keys: Unpack[Keywords]) -> None:
        resolved = configure(config, _overrides(keys))
        check_for_training(resolved)
        super().__init__(resolved)
        if ignored := _ignored_keys(config, resolved):
            log.warning(
                f"Trainer writes nothing by itself, so it ignores {', '.join(ignored)}. Use rollgrad.train, or call "
                "trainer.save and trainer.evaluate from your loop."
            )


def _ignored_keys(source: Source, config: Config) -> list[str]:
    """The keys for `train` that the user has turned on or changed. A recipe's own values do not count."""

    def value(config: Config, key: str) -> Any:
        return reduce(getattr, key.split("."), config)

    def is_given(key: str) -> bool:
        section, _, name = key.rpartition(".")
        return bool(section) and name in value(config, section).model_fields_set

    is_recipe = isinstance(source, str) and source in RECIPES and not Path(source).is_file()
    name = Path(source).stem if isinstance(source, str | os.PathLike) else "run"
    usual = configure(source, []) if is_recipe else configure({"model": "any", "out": f"runs/{name}"}, [])
    differs = {key for key in _LOOP_KEYS if value(config, key) != value(usual, key)}
    return [key for key in _LOOP_KEYS if value(config, key) and (key in differs or (is_given(key) and not is_recipe))]


def _overrides(keys: Mapping[str, Any]) -> list[RawConfig]:
    plain = {name: value for name, value in keys.items() if name not in ALIASES}
    return [parse_keywords(plain), parse_keywords({key: keys[name] for name, key in ALIASES.items() if name in keys})]
