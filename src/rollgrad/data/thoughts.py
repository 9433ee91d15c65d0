"""Separates a model's reply from its reasoning, in the markers of each family of chat templates."""

import re

_OPENS = (
    r"<(?:\w{1,12}:)?think>|\[THINK\]|◁think▷|<\|channel>(?:thought)?|<\|START_THINKING\|>|<\|content_thinking\|>"
    # Where a turn is a series of messages, all but the one to the user: reasoning, commentary and tool calls.
    r"|<\|channel\|>(?!final)[^<]{0,80}(?:<\|constrain\|>[^<]{0,20})?(?:<\|message\|>)?"
    r"|to=(?!user)[\w.]{1,80}<\|message\|>"
)
_CLOSES = r"</(?:\w{1,12}:)?think>|\[/THINK\]|◁/think▷|<channel\|>|<\|END_THINKING\|>"
# These end any message, and so a thought only if one is open.
_ENDS = r"<\|(?:end|eom|end_message)\|>|<\|channel\|>final|to=user(?=<\|message\|>)|<\|content_text\|>"
_TEMPLATE_MARKER = re.compile(f"(?P<opens>{_OPENS})|(?P<closes>{_CLOSES})|{_ENDS}")
# With the tags that prompts ask for, and that no template writes.
_MARKER = re.compile(
    rf"(?P<opens>{_OPENS}|<thinking>|<thought>|<\|begin_of_thought\|>)"
    rf"|(?P<closes>{_CLOSES}|</thinking>|</thought>|<\|end_of_thought\|>)|{_ENDS}"
)
_MENTION = re.compile(r"<think>(?:(?:[ `.]|and){0,9}</think>)?`? tags?\b")  # "use <think> and </think> tags"
_FRAMING = re.compile(
    r"<\|start\|>assistant|<\|channel\|>final|to=user(?=<\|message\|>)|<turn\|>"
    r"|<\|(?:message|end|return|eo[mt]|message_model|content_text|end_message|content_model_end_sampling"
    r"|(?:START|END)_(?:RESPONSE|TEXT)|(?:begin|end)_of_solution)\|>"
)
_TURN = (
    r"<[|\uff5c][^<>]{1,40}>|<[^<>]{1,40}\|>|\[/INST\]|</?(?:user|assistant|\w{1,12}_of_turn|\w{1,12}_\d+|seed:\w+)>"
    r"|(?i:\b(?:assistant|response):)"
)
_STARTS_A_REPLY = re.compile(rf"(?:{_TURN})\s*(?:assistant|model)?\s*\Z")


def reply_of(completion: str, context: str = "") -> str:
    """What follows the last thought: nothing if it is unfinished. `context` is the text before the completion."""
    thinking, start = _ends_in_a_thought(context), 0
    for marker in _MARKER.finditer(_without_mentions(completion)):
        if marker["opens"]:
            thinking = True
        elif marker["closes"] or thinking:
            thinking, start = False, marker.end()
    return "" if thinking else _FRAMING.sub("", completion[start:])


def split_thinking(completion: str, context: str = "") -> tuple[str, str]:
    """The first thought and all that is said outside thoughts, by the templates' own markers alone."""
    is_thinking, start, thoughts, said = _ends_in_a_thought(context), 0, list[str](), ""
    for marker in _TEMPLATE_MARKER.finditer(_without_mentions(completion)):
        text, start = completion[start : marker.start()], marker.end()
        if marker["closes"] and not is_thinking:  # the end of a thought that had no start
            thoughts, said = [said + text], ""
        elif is_thinking:
            thoughts.append(text)
        else:
            said += text
        is_thinking = bool(marker["opens"])
    if is_thinking:
        thoughts.append(completion[start:])
    said = _FRAMING.sub("", said if is_thinking else said + completion[start:])
    first = next(filter(None, (_FRAMING.sub("", thought).strip() for thought in thoughts)), "")
    return first, said.strip() if thoughts else said


def is_one_thought_then_a_reply(completion: str, require_open: bool) -> bool:
    markers = list(_TEMPLATE_MARKER.finditer(completion))
    opened = [marker for marker in markers if marker["opens"]]
    closed = [marker for marker in markers if marker["closes"]]
    if not opened:
        in_order = len(closed) == 1 and not require_open
    else:
        in_order = len(opened) == 1 and len(closed) <= 1 and not completion[: opened[0].start()].strip()
    return in_order and bool(reply_of(completion).strip())


def _without_mentions(text: str) -> str:
    return _MENTION.sub(lambda found: " " * len(found[0]), text)


def _ends_in_a_thought(context: str) -> bool:
    """Whether a template or a prefilled reply opened a thought. An instruction that names the marker does not."""
    markers = list(_MARKER.finditer(context))
    if not markers or not markers[-1]["opens"]:
        return False
    before, after = context[: markers[-1].start()][-100:], context[markers[-1].end() :]
    if not after.strip():
        return not re.search(r"(?i)\b(?:in|inside|within|with|use|using|tags?|the) \Z", before)
    on_its_own_line = before.endswith("\n") and after.startswith("\n")
    return bool(on_its_own_line or _STARTS_A_REPLY.search(before)) and not re.search(_TURN, after)
