"""Calls the user's callbacks after each step, and has the built-in one, `early_stopping`."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any

from rollgrad.config import Config
from rollgrad.config.schema import CallbackConfig
from rollgrad.errors import RankZeroError, UserCodeError, UserError, brief, did_you_mean, first_line
from rollgrad.event_loop import EventLoop
from rollgrad.monitoring.trainer_callback import TrainerCallbackAdapter
from rollgrad.parallel import Mesh
from rollgrad.storage.best import check_metric, check_metric_early, merits
from rollgrad.storage.logs import Row
from rollgrad.usercode.loading import function_name, load_function

_KEYWORDS = ("metrics", "evaluation", "trainer")
_HISTORY = "evaluations"  # only for a function that names it


def early_stopping(
    evaluation: Row | None, evaluations: Sequence[Row], *, metric: str, patience: int = 3, min_delta: float = 0.0
) -> bool:
    """Ends a run once `patience` evaluations in a row have not beaten the best `metric` by more than `min_delta`.

    It reads the logged evaluations and keeps no state, so a resumed run stops where an unbroken one would.
    """
    if evaluation is None:
        return False
    best, waited = -float("inf"), 0
    for merit in merits(evaluations, metric).values():
        best, waited = (merit, 0) if merit > best + min_delta else (best, waited + 1)
    return waited >= patience


class Callbacks:
    """A run's callbacks, loaded and checked. Every rank calls them, so they may use the trainer's methods."""

    def __init__(self, config: Config) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}  # by their names in errors
        self._adapters: dict[str, TrainerCallbackAdapter] = {}
        self._metrics = {"checkpoint.best": config.checkpoint.best}
        for index, spec in enumerate(config.callbacks):
            key = f"callbacks[{index}]"
            if hasattr(spec.function, "on_step_end"):
                where = f"{key} ({function_name(spec.function)})"  # type: ignore[arg-type]
                self._adapters[where] = self._functions[where] = TrainerCallbackAdapter(spec, config, where)
                continue
            if spec.function == "early_stopping":
                function, args = early_stopping, _early_stopping_args(spec, config, key)
                self._metrics[f"{key}.args.metric"] = args["metric"]
            elif isinstance(spec.function, str) and ":" not in spec.function:
                raise UserError(
                    f"{key}: the built-in callback is early_stopping. For your own, write file.py:function."
                )
            else:
                function, args = load_function(spec.function, key), spec.args
            where = f"{key} ({function_name(function)})"
            self._functions[where] = _with_its_keywords(function, args, where)
        for key, metric in self._metrics.items():
            if metric is not None:
                check_metric_early(config, metric, key)

    def check_metrics(self, evaluation: Row) -> None:
        """Refuses a name, of a metric that is watched, which evaluations do not have."""
        for key, metric in self._metrics.items():
            if metric is not None:
                check_metric(evaluation, metric, key)

    def begin(self, trainer: Any, evaluations: Sequence[Row], mesh: Mesh) -> None:
        _call({where: partial(each.begin, trainer, evaluations) for where, each in self._adapters.items()}, mesh)

    def after_step(
        self, trainer: Any, metrics: Row, evaluation: Row | None, history: Sequence[Row], mesh: Mesh
    ) -> bool:
        """Whether any of them, on any rank, asks to end the run. Each gets its own copies."""
        rows = {"metrics": metrics, "evaluation": evaluation, _HISTORY: history}
        return _call(
            {where: partial(f, deepcopy(rows) | {"trainer": trainer}) for where, f in self._functions.items()}, mesh
        )

    def end(self, trainer: Any, mesh: Mesh) -> None:
        _call({where: partial(each.end, trainer) for where, each in self._adapters.items()}, mesh)


def _call(calls: dict[str, Callable[[], Any]], mesh: Mesh) -> bool:
    """Whether any returned True. If one raises on any rank, all ranks do."""
    stops, failure = False, None
    for where, call in calls.items():
        try:
            result = call()
            if inspect.isawaitable(result):
                with closing(EventLoop()) as loop:
                    if isinstance(result := loop.gather([result])[0], BaseException):
                        raise result
            # Not any true value: a function that ends in `file.write(...)` returns a number.
            stops |= (result.item() if getattr(result, "shape", None) == () else result) is True
        except Exception as error:
            failure = UserCodeError(f"{where} raised {type(error).__name__} ({first_line(error)}).")
            failure.__cause__ = error
            break
    outcomes = mesh.world.all_gather_object((stops, failure is not None)) if calls else []
    if failed := [rank for rank, (_, has_failed) in enumerate(outcomes) if has_failed]:
        raise failure if failure and failed[0] == mesh.world.rank else RankZeroError
    return any(each for each, _ in outcomes)


def _with_its_keywords(function: Callable[..., Any], args: dict[str, Any], where: str) -> Callable[[Row], Any]:
    """A function of all the keywords, which calls `function` with those that it names."""
    if inspect.isclass(function):
        raise UserError(f"{where} is a class. Name a function, or an instance that can be called.")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise UserError(f"{where} does not say what arguments it takes. Wrap it in a function.") from None
    parameters = signature.parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    named = [name for name in (*_KEYWORDS, _HISTORY) if name in parameters or (takes_any and name != _HISTORY)]
    if unknown := [name for name in args if name not in parameters and not takes_any]:
        own = [name for name in parameters if name not in named]
        hint = did_you_mean(unknown[0], own) if own else "Remove it."
        raise UserError(f"{where}: args has {unknown[0]}, which is not an argument of the function. {hint}")
    try:
        signature.bind(**dict.fromkeys(named) | args)
    except TypeError as error:
        raise UserError(
            f"{where}: {error}. A callback is called with those that it names of the keywords {', '.join(_KEYWORDS)} "
            f"and {_HISTORY}, and with its `args`."
        ) from None
    return lambda given: function(**{name: given[name] for name in named} | args)


def _early_stopping_args(spec: CallbackConfig, config: Config, key: str) -> dict[str, Any]:
    args: dict[str, Any] = {"metric": config.checkpoint.best} | spec.args
    if config.eval.every is None or not config.evaluates:
        raise UserError(f"{key}: early_stopping needs evaluations during the run. Set data.eval and eval.every.")
    if not isinstance(args["metric"], str):
        raise UserError(
            f"{key}: early_stopping needs a held-out metric. Set checkpoint.best, or args: {{metric: pass@1}}."
        )
    patience, min_delta = args.get("patience", 1), args.get("min_delta", 0)
    if type(patience) is not int or patience < 1:
        raise UserError(f"{key}: patience is {brief(patience)}. Give a number of evaluations, of 1 or more.")
    if type(min_delta) not in (int, float) or not 0 <= min_delta < float("inf"):
        raise UserError(f"{key}: min_delta is {brief(min_delta)}. Give a number of 0 or more.")
    return args
