"""The rewards that a configuration can name with one word. Each is an ordinary reward function."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

from rollgrad.data.gym import gym_score
from rollgrad.data.thoughts import is_one_thought_then_a_reply, reply_of
from rollgrad.errors import UserError, brief
from rollgrad.records import Message
from rollgrad.rewards.llm_judge import judge
from rollgrad.rewards.maths import is_correct

TextsOrChats = Sequence[str | list[Message]]
Contexts = Sequence[str] | None  # for each completion, the rendered text before its last reply

_NUMBER = re.compile(
    r"(?:(?<!\w)-)?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?:e[-+]?[0-9]{1,4}\b)?"
)
_WORD = re.compile(r"\w+(?:['\u2019-]\w+)*")
_SENTENCE = re.compile(r"[^.!?,;\n]+[.!?][\"\u201d]?")


def math(completions: TextsOrChats, answer: Sequence[Any], contexts: Contexts = None, **_: Any) -> list[float | None]:
    """1 when the final answer equals `answer` mathematically. None when `answer` holds nothing to compare with."""
    return _best_match(
        _replies(completions, contexts), answer, lambda reply, expected: is_correct(reply, reply_of(expected).strip())
    )


def exact_match(
    completions: TextsOrChats, answer: Sequence[Any], contexts: Contexts = None, *, ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """1 when the reply, without its thinking and the space around it, is `answer`."""
    fold = str.casefold if ignore_case else str
    return _best_match(_replies(completions, contexts), answer, lambda reply, expected: fold(reply) == fold(expected))


def first_number(
    completions: TextsOrChats, answer: Sequence[Any], contexts: Contexts = None, **_: Any
) -> list[float | None]:
    """1 when the first whole number in the reply equals `answer`."""

    def numbers(text: str) -> list[Decimal]:
        text = text.replace("\u2212", "-").replace("{,}", ",")
        found = (Decimal(number.replace(",", "")) for number in _NUMBER.findall(text))
        return [number for number in found if number == number.to_integral_value()]

    def matches(reply: str, expected: str) -> bool:
        if not _NUMBER.fullmatch(expected.replace("\u2212", "-")) or not numbers(expected):
            raise UserError(
                f"first_number needs a whole number in the column answer, and got {brief(expected)}. "
                "For other answers, use the reward math."
            )
        return numbers(reply)[:1] == numbers(expected)

    return _best_match(_replies(completions, contexts), answer, matches)


def regex(completions: TextsOrChats, *, pattern: str, **_: Any) -> list[float]:
    """1 when `pattern` is found in the completion. A dot matches newlines too."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise UserError(f"the pattern {brief(pattern)} is not a regular expression: {error}.") from None
    return [float(compiled.search(_text(completion)) is not None) for completion in completions]


def uses_words(
    completions: TextsOrChats, words: Sequence[Any], contexts: Contexts = None, *, min_words: int = 6, **_: Any
) -> list[float | None]:
    """1 for one whole sentence of `min_words` or more that has all of `words`, and is no mere list of them.

    A list has a comma or a semicolon, has two of `words` side by side, or repeats any word but an article.
    """
    if type(min_words) is not int:
        raise UserError(f"min_words is a number of words, not {brief(min_words)}.")

    def score(reply: str, asked: Any) -> float | None:
        asked = asked.tolist() if getattr(asked, "ndim", 0) else asked
        listed = " ".join(map(_answer_text, asked if isinstance(asked, list | tuple) else [asked]))
        if not (wanted := set(_WORD.findall(listed.casefold()))):
            return None
        used = _WORD.findall(reply.casefold())
        once = [word for word in used if word not in ("a", "an", "the")]
        is_list = len({*once}) < len(once) or any({*neighbours} <= wanted for neighbours in pairwise(used))
        return float(bool(_SENTENCE.fullmatch(reply)) and len(used) >= min_words and wanted <= {*used} and not is_list)

    return [score(reply, asked) for reply, asked in zip(_replies(completions, contexts), words, strict=True)]


def think_format(completions: TextsOrChats, *, require_open: bool = False, **_: Any) -> list[float]:
    """1 for `<think>thoughts</think>reply`. The first tag may be missing, since many chat templates write it."""
    return [float(is_one_thought_then_a_reply(_text(completion), require_open)) for completion in completions]


def length(completion_ids: Sequence[Sequence[int]], *, target: int = 0, **_: Any) -> list[float]:
    """Minus the distance in tokens from `target`. With the default, shorter is better."""
    if not isinstance(target, int | float):
        raise UserError(f"the target of length is a number of tokens, not {brief(target)}.")
    return [float(-abs(len(ids) - target)) for ids in completion_ids]


def overlong_penalty(
    completion_ids: Sequence[Sequence[int]], *, max_length: int, buffer: int | None = None, **_: Any
) -> list[float]:
    """DAPO's soft penalty: 0, and then falling to -1 over the last `buffer` tokens before `max_length`.

    In a run `max_length` defaults to `sampling.max_new_tokens`. `buffer` defaults to a fifth of it, as in the paper.
    """
    if type(max_length) is not int or max_length < 1:
        raise UserError(f"max_length is a number of tokens, not {brief(max_length)}.")
    buffer = max(max_length // 5, 1) if buffer is None else buffer
    if type(buffer) is not int or not 1 <= buffer <= max_length:
        raise UserError(f"buffer is {brief(buffer)}. Give a number of tokens from 1 to max_length, {max_length:,}.")
    return [min(max((max_length - buffer - len(ids)) / buffer, -1.0), 0.0) for ids in completion_ids]


def reasoning_gym(
    completions: TextsOrChats, gym: Sequence[dict[str, Any] | None], contexts: Contexts = None, **_: Any
) -> list[float | None]:
    """The task's own score for what is between the last `<answer>` tags, or else for the whole reply."""

    def score(reply: str, problem: dict[str, Any]) -> float:
        # The prompt may have written the first tag, and a stop token may have been the second.
        given = reply.rpartition("<answer>")[2].partition("</answer>")[0].strip()
        return gym_score(problem, given) if given else 0.0

    pairs = zip(_replies(completions, contexts), gym, strict=True)
    return [None if problem is None else score(reply, problem) for reply, problem in pairs]


BUILTIN_REWARDS: dict[str, Callable[..., Any]] = {
    "exact_match": exact_match,
    "first_number": first_number,
    "judge": judge,
    "length": length,
    "math": math,
    "overlong_penalty": overlong_penalty,
    "reasoning_gym": reasoning_gym,
    "regex": regex,
    "think_format": think_format,
    "uses_words": uses_words,
}


def _best_match(
    replies: Sequence[str], answers: Sequence[Any], compare: Callable[[str, str], bool | None]
) -> list[float | None]:
    """The best score over a row's answers, which may be one or a list. A row with none is not scored."""
    scores: list[float | None] = []
    for reply, answer in zip(replies, answers, strict=True):
        answer = answer.tolist() if getattr(answer, "ndim", 0) else answer
        accepted = map(_answer_text, answer if isinstance(answer, list | tuple) else [answer])
        matches = [compare(reply, expected) for expected in accepted if expected]
        scores.append(max((float(match) for match in matches if match is not None), default=None))
    return scores


def _answer_text(answer: Any) -> str:
    if answer is None or answer != answer:
        return ""
    if isinstance(answer, dict):
        raise UserError(
            f"the answer is a mapping: {brief(answer)}. Add columns: {{answer: COLUMN.FIELD}} to the reward."
        )
    if isinstance(answer, float):  # a column of whole numbers with a gap in it arrives as floats
        return format(Decimal(str(answer)).normalize(), "f")
    return str(answer).strip()


def _replies(completions: TextsOrChats, contexts: Contexts) -> list[str]:
    """What each completion says in the end, outside its thoughts. A call to a tool is no answer."""
    replies = []
    for completion, context in zip(completions, contexts or [""] * len(completions), strict=True):
        message = _last_reply(completion)
        if "reasoning_content" in message or "thinking" in message:  # the thought has been parsed out already
            context = ""
        replies.append("" if message.get("tool_calls") else reply_of(_text(completion), context).strip())
    return replies


def _last_reply(completion: str | list[Message]) -> Message:
    if isinstance(completion, str):
        return {"content": completion}
    return next((m for m in reversed(completion) if m.get("role", "assistant") == "assistant"), {})


def _text(completion: str | list[Message]) -> str:
    content = _last_reply(completion).get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
