"""Runs a transformers `TrainerCallback` as one of rollgrad's callbacks, so that those of a TRL script carry over."""

import inspect
import logging
import os
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from rollgrad.config import Config
from rollgrad.config.schema import CallbackConfig
from rollgrad.errors import UserError
from rollgrad.storage.best import is_minimised, metric_name
from rollgrad.storage.logs import Row, as_number, scalars

log = logging.getLogger(__name__)

_TRL_NAMES = {
    "reward/mean": "reward",
    "reward/std": "reward_std",
    "reward/flat_groups": "frac_reward_zero_std",
    "completion/mean_length": "completions/mean_length",
    "completion/truncated": "completions/clipped_ratio",
    "lr": "learning_rate",
}
_CALLED = ("on_train_begin", "on_step_end", "on_log", "on_evaluate", "on_train_end")


class TrainerCallbackAdapter:
    """Calls the events of `_CALLED`, and obeys `control.should_training_stop`. `where` names the callback in errors."""

    def __init__(self, spec: CallbackConfig, config: Config, where: str) -> None:
        import transformers

        self._callback: Any = spec.function(**spec.args) if inspect.isclass(spec.function) else spec.function
        self._stops_early, metric = (
            isinstance(self._callback, transformers.EarlyStoppingCallback),
            config.checkpoint.best,
        )
        if self._stops_early and (metric is None or config.eval.every is None):
            raise UserError(f"{where} needs a metric to watch. Set checkpoint.best and eval.every.")
        usual = vars(transformers.TrainerCallback).items()
        own = [
            name
            for name, method in usual
            if name.startswith("on_") and getattr(type(self._callback), name) is not method
        ]
        if unused := [name for name in own if name not in _CALLED]:
            log.warning(f"{where}: its {unused[0]} is never called. The events are {', '.join(_CALLED)}.")
        self._state, self._control = transformers.TrainerState(), transformers.TrainerControl()
        self._args = SimpleNamespace(
            output_dir=config.out,
            learning_rate=config.update.lr,
            seed=config.seed,
            logging_steps=1,
            eval_steps=config.eval.every,
            eval_strategy="steps" if config.eval.every else "no",
            save_steps=config.checkpoint.every,
            load_best_model_at_end=metric is not None,
            metric_for_best_model=metric and metric_name(metric),
            greater_is_better=metric and not is_minimised(metric),
        )

    def begin(self, trainer: Any, evaluations: Sequence[Row]) -> None:
        """`evaluations` are those so far, from which `EarlyStoppingCallback` gets back its count on resume."""
        state = self._state
        state.max_steps = self._args.max_steps = trainer.config.steps
        state.is_world_process_zero = os.environ.get("RANK", "0") == "0"
        state.is_local_process_zero = os.environ.get("LOCAL_RANK", "0") == "0"
        for evaluation in (row for row in evaluations if row["step"]):
            self._evaluated(trainer, evaluation, tells=self._stops_early)
        state.global_step, self._control.should_training_stop = trainer.step, False
        self._event("on_train_begin", trainer)

    def __call__(self, given: dict[str, Any]) -> bool:
        trainer, self._state.global_step = given["trainer"], given["metrics"]["step"]
        self._event("on_step_end", trainer)
        self._log(trainer, _with_trl_names(given["metrics"]))
        if given["evaluation"] is not None:
            self._log(trainer, _with_trl_names(given["evaluation"], "eval_"))
            self._evaluated(trainer, given["evaluation"], tells=True)
        return bool(self._control.should_training_stop)

    def end(self, trainer: Any) -> None:
        self._event("on_train_end", trainer)

    def _log(self, trainer: Any, logs: Row) -> None:
        self._state.log_history.append(logs | {"step": self._state.global_step})
        self._event("on_log", trainer, logs=logs)

    def _evaluated(self, trainer: Any, evaluation: Row, *, tells: bool) -> None:
        """As in transformers, the callback sees the best metric from before this evaluation."""
        if tells:
            self._event("on_evaluate", trainer, metrics=_with_trl_names(evaluation, "eval_"))
        state, sign = self._state, 1 if self._args.greater_is_better else -1
        value = as_number(evaluation.get(self._args.metric_for_best_model))
        if value is not None and (state.best_metric is None or sign * value > sign * state.best_metric):
            state.best_metric, state.best_global_step = value, evaluation["step"]

    def _event(self, name: str, trainer: Any, **more: Any) -> None:
        more |= {"model": trainer.model, "processing_class": trainer.processing_class}
        self._control = getattr(self._callback, name)(self._args, self._state, self._control, **more) or self._control


def _with_trl_names(row: Row, prefix: str = "") -> Row:
    """Its numbers, under rollgrad's names and under TRL's."""
    numbers = {name: value for name, value in scalars(row).items() if name != "step"}
    renamed = {
        _TRL_NAMES.get(name) or re.sub("^reward/(?=[^/]+/mean$)", "rewards/", name): x for name, x in numbers.items()
    }
    kl = [value for name, value in numbers.items() if re.fullmatch("kl/[^/]+", name)]
    return {prefix + name: value for name, value in (numbers | renamed | ({"kl": kl[0]} if kl else {})).items()}
