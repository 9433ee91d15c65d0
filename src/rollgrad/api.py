"""The Python interface. Each function takes a YAML file, a recipe's name or a mapping, and keys that override it."""

import os
from typing import Any

from rollgrad.config import Config, parse_keywords
from rollgrad.preflight.checks import check_for_evaluation, check_for_training, checked_samples_file
from rollgrad.recipes import Source, configure
from rollgrad.run import loop, trainer


def train(config: Source = None, /, *, progress: bool = True, **keys: Any) -> loop.Result:
    """Trains, and writes the run's folder. On a folder that holds part of the same run, it resumes.

    Keys are those of docs/configuration.md. `model` may also be a loaded model, with `tokenizer` beside it; `data` a
    list or a `datasets` object; and wherever a function is named, the function itself will do.

        result = rollgrad.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", data=rows, rewards=[score], steps=20)
    """
    resolved = _configure(config, keys)
    check_for_training(resolved)
    return loop.run(resolved, show_progress=progress)


def evaluate(config: Source = None, /, *, save: str | os.PathLike[str] | None = None, **keys: Any) -> dict[str, Any]:
    """Scores `model.name` on `data.eval`: pass@k for each of `eval.k`, and the mean reward.

    `save` is a file for the samples.
    """
    resolved = _configure(config, keys)
    check_for_evaluation(resolved)
    return trainer.evaluate_model(resolved, checked_samples_file(save))


class Trainer(trainer.Trainer):
    """The steps of `train`, for a loop of your own. It takes the same arguments, and writes nothing by itself.

    with rollgrad.Trainer("quickstart") as trainer:
        for _ in range(trainer.config.steps):
            metrics = trainer.update(trainer.score(trainer.collect()))
    """

    def __init__(self, config: Source = None, /, **keys: Any) -> None:
        resolved = _configure(config, keys)
        check_for_training(resolved)
        super().__init__(resolved)


def _configure(config: Source, keys: dict[str, Any]) -> Config:
    tokenizer = {"model.tokenizer": keys.pop("tokenizer")} if "tokenizer" in keys else {}
    return configure(config, [parse_keywords(keys), parse_keywords(tokenizer)])
