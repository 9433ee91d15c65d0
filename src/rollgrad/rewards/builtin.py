"""The rewards that a configuration can name with one word. Each is an ordinary reward function."""

import re
import threading
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from types import ModuleType
from typing import Any

from rollgrad.data.gym import gym_score
from rollgrad.errors import UserError, brief
from rollgrad.records import Message

TextsOrChats = Sequence[str | list[Message]]

_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?")


def math(completions: TextsOrChats, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 when the final answer equals `answer` mathematically. None when `answer` holds nothing to compare with."""
    checker = _math_verify()
    # Its time limits are alarms, which only the main thread can set.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None

    def judge(text: str, expected: str) -> bool | None:
        if not (gold := _parse_gold(expected, seconds)):
            return None
        reply = _reply(text)
        if marked := re.findall(r"^#### *([-$]*[\d.,/]*\d)\.? *\Z", reply.rstrip(), re.MULTILINE):
            reply = marked[0]
        elif _is_bare_latex(bare := reply.strip().removesuffix(".")):
            reply = f"${bare}$"
        return checker.verify(gold, checker.parse(reply, parsing_timeout=seconds), timeout_seconds=seconds)

    return _best_match(completions, answer, judge)


def exact_match(
    completions: TextsOrChats, answer: Sequence[Any], *, ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """1 when the reply, without its thinking and the space around it, is `answer`."""
    fold = str.casefold if ignore_case else str
    return _best_match(completions, answer, lambda text, expected: fold(_reply(text).strip()) == fold(expected))


def first_number(completions: TextsOrChats, answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 when the first whole number in the completion equals `answer`."""

    def judge(text: str, expected: str) -> bool:
        if not _NUMBER.fullmatch(expected) or expected.partition(".")[2].strip("0"):
            raise UserError(f"first_number needs a whole number in the column answer, and got {brief(expected)}.")
        numbers = (Decimal(found[0].replace(",", "")) for found in _NUMBER.finditer(text))
        first = next((number for number in numbers if number == number.to_integral_value()), None)
        return first == Decimal(expected.replace(",", ""))

    return _best_match(completions, answer, judge)


def regex(completions: TextsOrChats, *, pattern: str, **_: Any) -> list[float]:
    """1 when `pattern` is found in the completion. A dot matches newlines too."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise UserError(f"the pattern {brief(pattern)} is not a regular expression: {error}.") from None
    return [float(compiled.search(_text(completion)) is not None) for completion in completions]


def think_format(completions: TextsOrChats, *, require_open: bool = False, **_: Any) -> list[float]:
    """1 for `<think>thoughts</think>reply`. The first tag may be missing, since many chat templates write it."""

    def judge(text: str) -> bool:
        rest = text.lstrip().removeprefix("<think>")
        if "<think>" in rest or rest.count("</think>") != 1 or (require_open and rest == text.lstrip()):
            return False
        return bool(_reply(rest).strip())

    return [float(judge(_text(completion))) for completion in completions]


def length(completion_ids: Sequence[Sequence[int]], *, target: int = 0, **_: Any) -> list[float]:
    """Minus the distance in tokens from `target`. With the default, shorter is better."""
    if not isinstance(target, int | float):
        raise UserError(f"the target of length is a number of tokens, not {brief(target)}.")
    return [float(-abs(len(ids) - target)) for ids in completion_ids]


def reasoning_gym(completions: TextsOrChats, gym: Sequence[dict[str, Any] | None], **_: Any) -> list[float | None]:
    """The task's own score for what is between the last `<answer>` tags, or else for the whole reply."""
    scores: list[float | None] = []
    for completion, problem in zip(completions, gym, strict=True):
        reply = _reply(_text(completion))
        tagged = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", reply, re.DOTALL)
        scores.append(None if problem is None else gym_score(problem, (tagged[-1] if tagged else reply).strip()))
    return scores


BUILTIN_REWARDS: dict[str, Callable[..., Any]] = {
    "exact_match": exact_match,
    "first_number": first_number,
    "length": length,
    "math": math,
    "reasoning_gym": reasoning_gym,
    "regex": regex,
    "think_format": think_format,
}


def _best_match(
    completions: TextsOrChats, answers: Sequence[Any], judge: Callable[[str, str], bool | None]
) -> list[float | None]:
    """The best score over a row's answers, which may be one or a list. A row with none is not scored."""
    scores: list[float | None] = []
    for completion, answer in zip(completions, answers, strict=True):
        accepted = map(_answer_text, answer if isinstance(answer, list | tuple) else [answer])
        matches = [judge(_text(completion), expected) for expected in accepted if expected]
        scores.append(max((float(match) for match in matches if match is not None), default=None))
    return scores


def _answer_text(answer: Any) -> str:
    if answer is None or answer != answer:
        return ""
    if isinstance(answer, float):  # a column of whole numbers with a gap in it arrives as floats
        return format(Decimal(str(answer)).normalize(), "f")
    return str(answer).strip()


def _text(completion: str | list[Message]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _reply(text: str) -> str:
    return text.rpartition("</think>")[2]


def _is_bare_latex(reply: str) -> bool:
    """A formula or a letter with no dollars and no words, in which math-verify would look only for a number."""
    has_more = re.search(r"[$:\n]|\\boxed|\\[(\[]|(?<![\\{A-Za-z])[A-Za-z]{2,}\b(?![^{]*\})", reply)
    return not has_more and re.search(r"[\\^]|\A[A-Za-z]\Z", reply) is not None


def _math_verify() -> ModuleType:
    try:
        import math_verify
    except ImportError:
        raise UserError("the reward math needs math-verify. Run: pip install math-verify") from None
    return math_verify


@lru_cache(maxsize=1024)
def _parse_gold(answer: str, seconds: int | None) -> list[Any]:
    answer = re.split(r"####|\n(?:A|Answer):(?=.+\Z)", answer)[-1].strip()
    # Bare LaTeX is read only between dollars: without them, `2\sqrt{3}` would be 2. Prose is searched for its answer.
    is_prose = re.search(r"\$.*\$|\\boxed|\\\(|\\\[|\n|(?<![\\{\w])[A-Za-z]{3,}[ :]", answer)
    return _math_verify().parse(answer if is_prose else f"${answer}$", parsing_timeout=seconds)
