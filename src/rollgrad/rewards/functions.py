"""Wraps a reward function: builds its keyword arguments, and checks what it returns."""

import inspect
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

from rollgrad.config.data import RewardConfig
from rollgrad.data.columns import find_column
from rollgrad.errors import UserCodeError, UserError, brief, did_you_mean, first_line
from rollgrad.records import Episode, Message, Prompt
from rollgrad.rewards.builtin import BUILTIN_REWARDS
from rollgrad.usercode.loading import copied, function_name, load_function

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class RewardInput:
    """One completion's entries in the arguments of `Rewards.score`."""

    prompt: Prompt
    text: str
    ids: Sequence[int]
    episode: Episode | None = None

    @property
    def messages(self) -> list[Message]:
        """The completion as a chat."""
        return self.episode.messages if self.episode else [{"role": "assistant", "content": self.text}]

    def show(self) -> str:
        """Indented lines for an error message."""
        shown = [("prompt", self.prompt.content, 500), ("completion", self.text, 1000)]
        shown += [(name, value, 200) for name, value in list(self.prompt.columns.items())[:8]]
        return "".join(f"\n  {name}: {brief(value, limit)}" for name, value, limit in shown)


class RewardFunction:
    def __init__(self, spec: RewardConfig, key: str) -> None:
        assert spec.function is not None
        if isinstance(spec.function, str) and ":" not in spec.function:
            if spec.function not in BUILTIN_REWARDS:
                raise UserError(
                    f"{key}: there is no built-in reward {spec.function}. "
                    f"{did_you_mean(spec.function, BUILTIN_REWARDS)} "
                    "For your own, write file.py:function; for a reward model, {model: ...}."
                )
            self.function = BUILTIN_REWARDS[spec.function]
        else:
            self.function = load_function(spec.function, key)
        self.name = spec.name or function_name(self.function)
        self._where, self._args = f"{key} ({self.name})", spec.args
        self._builtin = any(self.function is builtin for builtin in BUILTIN_REWARDS.values())
        self._read_signature()
        if self._builtin:
            self._try_builtin()

    def _read_signature(self) -> None:
        if inspect.isclass(self.function):
            raise UserError(f"{self._where} is a class. Name a function, or an instance that can be called.")
        try:
            parameters = list(inspect.signature(self.function).parameters.values())
        except (TypeError, ValueError):
            raise UserError(f"{self._where} does not say what arguments it takes. Wrap it in a function.") from None
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise UserError(f"{self._where} is called with keywords. Write it as f(completions, **columns).")
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._named = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = not self._builtin and any(p.kind is p.VAR_KEYWORD for p in parameters)
        settable = [name for name in self._named if name not in STANDARD_ARGUMENTS]
        if self._builtin:
            # A built-in's keyword-only arguments are options, which a column of the same name must not fill.
            settable = [p.name for p in named if p.kind is p.KEYWORD_ONLY]
            self._named = [name for name in self._named if name not in settable]
            if missing := [name for name in settable if name in self._required and name not in self._args]:
                raise UserError(f"{self._where} needs an argument. Add args: {{{missing[0]}: ...}} to the reward.")
        for name in self._args:
            if name in STANDARD_ARGUMENTS or not (self._takes_any or name in settable):
                hint = did_you_mean(name, settable) if settable else "Remove it."
                raise UserError(f"{self._where}: args has {name}, which is not an option of the function. {hint}")

    def _try_builtin(self) -> None:
        """Finds a bad option or a missing library now, and imports that library before a timeout is counting."""
        try:
            self.function(completions=["1"], completion_ids=[[1]], answer=["1"], gym=[None], **self._args)
        except UserError as error:
            raise UserError(f"{self._where}: {error}") from None

    def check_columns(self, columns: Collection[str]) -> None:
        for name in self._required:
            if name not in STANDARD_ARGUMENTS and name not in self._args and find_column(name, columns) is None:
                if name == "gym":
                    raise UserError(f"{self._where} scores its own tasks. Set data.train=reasoning_gym:TASK.")
                raise UserError(
                    f"{self._where} needs the argument {name}, and the data has no such column. A reward is given "
                    f"{', '.join([*STANDARD_ARGUMENTS, *columns])}. Rename the argument or the column."
                )

    def call(self, samples: Sequence[RewardInput]) -> Any:
        """What the function returns, which may have to be awaited, or else the exception that it raises."""
        arguments = self._arguments(samples)
        try:
            return self.function(**arguments)
        except (Exception, SystemExit) as error:
            return error

    def _arguments(self, samples: Sequence[RewardInput]) -> dict[str, Any]:
        """The keywords of one call. Each sample's values are its own copies, which the function may change."""
        columns = dict.fromkeys(name for sample in samples for name in sample.prompt.columns)
        self.check_columns(columns)
        sources = {name: name for name in columns} if self._takes_any else {}
        sources |= {name: column for name in self._named if (column := find_column(name, columns)) is not None}
        given = {name: [copied(s.prompt.columns.get(column)) for s in samples] for name, column in sources.items()}
        standard: dict[str, list[Any]] = {
            "prompts": [copied(s.prompt.content) for s in samples],
            "completions": [s.text if isinstance(s.prompt.content, str) else copied(s.messages) for s in samples],
            "completion_ids": [list(s.ids) for s in samples],
        }
        given |= {name: values for name, values in standard.items() if self._takes_any or name in self._named}
        return given | {name: copied(value) for name, value in self._args.items()}

    def values(self, returned: Any, samples: Sequence[RewardInput]) -> list[float | None]:
        """What a call returned, as one finite number or None for each sample."""
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        expected = f"a list with one number or None for each of the {len(samples)} completion(s)"
        if not isinstance(values, list | tuple):
            came = "None" if returned is None else f"the {type(returned).__name__} {brief(returned)}"
            raise UserError(f"{self._where} returned {came}. Return {expected}.")
        if len(values) != len(samples):
            raise UserError(f"{self._where} returned {len(values)} value(s): {brief(values)}. Return {expected}.")
        return [self._number(value, sample) for value, sample in zip(values, samples, strict=True)]

    def _number(self, value: Any, sample: RewardInput) -> float | None:
        if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1:
            value = value.item()
        if value is None:
            return None
        if not isinstance(value, Real | Decimal):
            raise UserError(
                f"{self._where} returned the {type(value).__name__} {brief(value)} for row {sample.prompt.row}. "
                "Return a number or None for each completion."
            )
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if math.isinf(number):
            raise UserError(
                f"{self._where} returned {number} for row {sample.prompt.row}. Return a finite number, or None to "
                f"leave the completion unscored.{sample.show()}"
            )
        return None if math.isnan(number) else number

    def failure(self, error: BaseException, sample: RewardInput, *, alone: bool = True) -> Exception:
        """The error to raise from `error`. `alone` says whether this sample is known to be the cause."""
        if self._builtin and isinstance(error, UserError):
            return UserError(f"{self._where}, row {sample.prompt.row}: {error}")
        where = (
            "on a completion of" if alone else "on a batch in which no one sample was found at fault. It begins with"
        )
        return UserCodeError(
            f"{self._where} raised {type(error).__name__} ({first_line(error)}) {where} "
            f"row {sample.prompt.row}:{sample.show()}"
        )
