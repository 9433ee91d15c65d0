"""Builds the keyword arguments of a reward function, from its signature, its configuration and the samples."""

import inspect
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollgrad.config.data import RewardConfig
from rollgrad.data import Rows
from rollgrad.data.columns import find_column
from rollgrad.data.image_column import with_pil_images
from rollgrad.errors import UserError, brief, did_you_mean
from rollgrad.records import Episode, Message, Prompt
from rollgrad.usercode.loading import copied

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids")
TRAINER_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")  # as in TRL; they are not lists
ENVIRONMENTS = "environments"  # as in TRL: each episode's instance of the environment
_MISSING = object()


@dataclass(frozen=True)
class RewardInput:
    """One completion's entries in the arguments of `Rewards.score`."""

    prompt: Prompt
    text: str
    ids: Sequence[int]
    episode: Episode | None = None
    context: str = ""  # the rendered text before its last reply, in which a template may have opened a thought
    group: int | None = None

    @property
    def messages(self) -> list[Message]:
        """The completion as a chat."""
        return self.episode.messages if self.episode else [{"role": "assistant", "content": self.text}]

    def show(self) -> str:
        """Indented lines for an error message."""
        shown = [("prompt", self.prompt.content, 500), ("completion", self.text, 1000)]
        shown += [(name, value, 200) for name, value in list(self.prompt.columns.items())[:8]]
        return "".join(f"\n  {name}: {brief(value, limit)}" for name, value, limit in shown)


class Arguments:
    """What one function is called with. `where` names it in errors."""

    def __init__(self, function: Callable[..., Any], spec: RewardConfig, where: str, *, builtin: bool) -> None:
        self._where, self._args, self.paths = where, spec.args, spec.columns
        if inspect.isclass(function):
            raise UserError(f"{where} is a class. Name a function, or an instance that can be called.")
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            raise UserError(f"{where} does not say what arguments it takes. Wrap it in a function.") from None
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise UserError(f"{where} is called with keywords. Write it as f(completions, **columns).")
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._required = [p.name for p in named if p.default is p.empty]
        self.takes_any = not builtin and any(p.kind is p.VAR_KEYWORD for p in parameters)
        # A built-in's keyword-only arguments are options, which a column of the same name must not fill.
        options = [p.name for p in named if builtin and p.kind is p.KEYWORD_ONLY]
        self.reads_contexts = builtin and any(p.name == "contexts" for p in named)
        self._reads_groups = builtin and any(p.name == "groups" for p in named)
        internal = [*options, "contexts", "groups"] if builtin else []
        self._named = [p.name for p in named if p.name not in internal]
        self.names_environments = ENVIRONMENTS in self._named and ENVIRONMENTS not in (*self._args, *self.paths)
        self._bound = getattr(function, "keywords", None) or {}  # by a partial
        if missing := [name for name in options if name in self._required and name not in self._args]:
            raise UserError(f"{where} needs an argument. Add args: {{{missing[0]}: ...}} to the reward.")
        from_data = [name for name in self._named if name not in STANDARD_ARGUMENTS]
        self._check_names("args", self._args, options if builtin else from_data, "an option")
        self._check_names("columns", self.paths, from_data, "an argument")

    def check_columns(self, columns: Collection[str], example: Mapping[str, Any] | None = None) -> None:
        """`example` is a row, whose inner fields the message can then offer."""
        for name in self._required:
            if name in (*STANDARD_ARGUMENTS, *TRAINER_ARGUMENTS, *self._args, *self.paths):
                continue
            if find_column(name, columns) is None:
                if name == "gym":
                    raise UserError(f"{self._where} scores its own tasks. Set data.train=reasoning_gym:TASK.")
                if "solution_str" in self._required and find_column("solution_str", columns) is None:
                    raise UserError(
                        f"{self._where} takes solution_str, as a verl reward does, so it scores one completion. Wrap "
                        "it in a function of (completions, **columns) that calls it for each."
                    )
                paths = list(_paths(example)) if example else list(columns)
                fields = [path for path in paths if path not in columns]
                raise UserError(
                    f"{self._where} needs the argument {name}, and the data has no such column. A reward is given "
                    f"{', '.join([*STANDARD_ARGUMENTS, *columns])}."
                    + f" Inside those are {', '.join(fields[:20])}." * bool(fields)
                    + f" Add columns: {{{name}: {_likeliest(name, paths)}}} to the reward, or rename the argument."
                )

    def check_rows(self, rows: Rows, key: str, columns: Collection[str]) -> None:
        self.check_columns(columns, rows[0][1])
        for name, path in self.paths.items():
            if all(_field(rows[index][1], path) is _MISSING for index in range(len(rows))):
                raise UserError(
                    f"{self._where}: columns has {name}: {path}, which no row of {key} has. "
                    f"{did_you_mean(path, _paths(rows[0][1]))}"
                )

    def build(
        self, samples: Sequence[RewardInput], from_trainer: Mapping[str, Any], *, unasked: bool
    ) -> dict[str, Any]:
        """The keywords of one call. Each sample's values are its own copies, which the function may change.

        With `unasked`, a function with `**kwargs` also gets those of `from_trainer` that it does not name.
        """
        columns = dict.fromkeys(name for sample in samples for name in sample.prompt.columns)
        self.check_columns(columns)
        given = {
            name: value
            for name, value in from_trainer.items()
            if (name in self._named or (unasked and self.takes_any)) and name not in self._bound
        }
        sources = {name: name for name in columns} if self.takes_any else {}
        sources |= {name: column for name in self._named if (column := find_column(name, columns)) is not None}
        given |= {name: [_own(s.prompt.columns.get(column)) for s in samples] for name, column in sources.items()}
        for name, path in self.paths.items():
            given[name] = [_own(field_at(sample.prompt.columns, path)) for sample in samples]
        standard: dict[str, list[Any]] = {
            "prompts": [copied(s.prompt.content) for s in samples],
            "completions": [s.text if isinstance(s.prompt.content, str) else copied(s.messages) for s in samples],
        }
        if self.takes_any or "completion_ids" in self._named:
            shared: dict[int, int] = {}  # one object for each id: one for each token would take five times the memory
            standard["completion_ids"] = [list(map(shared.setdefault, s.ids, s.ids)) for s in samples]
        given |= {name: values for name, values in standard.items() if self.takes_any or name in self._named}
        if self.reads_contexts:
            given["contexts"] = [sample.context for sample in samples]
        if self._reads_groups and all(sample.group is not None for sample in samples):
            given["groups"] = [sample.group for sample in samples]
        return given | {name: copied(value) for name, value in self._args.items()}

    def _check_names(self, key: str, names: Collection[str], allowed: Sequence[str], what: str) -> None:
        for name in names:
            if name in STANDARD_ARGUMENTS or not (self.takes_any or name in allowed):
                hint = did_you_mean(name, allowed) if allowed else "Remove it."
                if name == "api_key" and "api_key_env" in allowed:
                    hint = "Put the key in the variable OPENAI_API_KEY, or in one that api_key_env names."
                raise UserError(f"{self._where}: {key} has {name}, which is not {what} of the function. {hint}")


def _own(cell: Any) -> Any:
    return with_pil_images(copied(cell))


def field_at(row: Mapping[str, Any], path: str) -> Any:
    """What a dotted path names in a row, or None."""
    return None if (field := _field(row, path)) is _MISSING else field


def _field(value: Any, path: str) -> Any:
    """A name may itself have dots, and a cell may hold its fields as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        fields, parts = {str(name): field for name, field in value.items()}, path.split(".")
        for end in range(len(parts), 0, -1):
            if (name := find_column(".".join(parts[:end]), fields)) is not None:
                return fields[name] if end == len(parts) else _field(fields[name], ".".join(parts[end:]))
    return _MISSING


def _paths(row: Mapping[str, Any]) -> Iterator[str]:
    for name, value in row.items():
        yield str(name)
        if isinstance(value, Mapping):
            yield from (f"{name}.{path}" for path in _paths(value))


def _likeliest(name: str, paths: Sequence[str]) -> str:
    """For a message. In verl's data, `extra_info.answer` is a worked solution and `ground_truth` the answer."""
    wanted = ("ground_truth", name) if name in ("answer", "solution") else (name,)
    return next((path for last in wanted for path in paths if path.rpartition(".")[2] == last), "COLUMN")
