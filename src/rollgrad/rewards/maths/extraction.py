"""Finds the final answer in a reply or a worked solution: in a box, in tags, in a statement, or else at its end."""

import re
from collections.abc import Iterator
from functools import lru_cache

from rollgrad.rewards.maths import prose
from rollgrad.rewards.maths.comparison import restates
from rollgrad.rewards.maths.notation import MAX_CHARACTERS, choice, plain_text
from rollgrad.rewards.maths.prose import CORRECTION, Kind, Span, as_list, before, is_value, linked, values_in

MAX_MARKERS = 30  # how many of the last boxes, tags and statements are read, in a reply that repeats itself

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s*|<\|begin_of_box\|>")
_BRACE = re.compile(r"\\.|[{}]")
_AFTER_A_BOX = re.compile(r"(?:\$\$?|\s?\\[)\]])?( ?\\?%)?")
_TAG = re.compile(r"(?is)<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)")
_PLACEHOLDER = re.compile(r"(?is)[\s.]*|\W*(?:your |final |the )*answer(?: here)?\W*|\s*(?:and|tags?\b.*)\s*")
_MENTION = re.compile(r"(?i)\b(?:in|into|inside|within|between|with|using|use)(?: an?| the)?[ $`\"']*\Z")
_STATEMENT = re.compile(
    r"(?im)(?P<hashes>####)|^(?-i:A):(?=.*+\s*+\Z)|答案[是为:\uff1a]+|故选[:\uff1a]?"
    r"|(?P<heading>^[#* ]{0,8}(?:final )?answer\**(?= *\n))"
    r"|(?<!this )(?:(?P<final>final |correct )?answer|correct (?:option|choice))(?![a-z>])[*_\"]*"
    r"(?:(?: (?:to|for) [^.\n:]{1,60}?)? (?:is|are|would be|should be|must be)\b[*_]*:?| ?[:=\uff1a])"
)
_SENTENCE = re.compile(rf"[\s:]*(?:[*_]+\s+)?((?:{prose.DELIMITED}|(?<=\b[A-Jap])\.|(?!\.[*_]*(?:\s|\Z))[^\n])*)")
_EXPLANATION = re.compile(r"(?i)\W*(?:explanation|reason|solution|verif|check)")
_LIST = re.compile(r"[*: ]*\n\s*(?:1\. [A-Z*]|[-*] .*\n[-*] )")
_LEAD_IN = re.compile(r"(?i)\W*(?:(?:about|approximately|exactly|either|indeed|therefore|option|choice|[a-z] ?=)\W*)*")
_SUPPOSITION = re.compile(
    r"(?i)\b(?:if|whether|suppose|assume|assuming|check(?:ing)?|verify(?:ing)?|why)\b[^.,:\n]*\Z"
    r"|\b(?:calculate|compute|determine) the \Z"
)
_RETRACTION = re.compile(
    r"(?i)\W*+(?!but (?:it|that) is \d)(?:(?:wait|but|hmm+|actually|oh|no)\W++){1,4}"
    r"(?:no(?! ?\w)|(?:that|this)(?:'s| is) (?:wrong|incorrect|not (?:right|correct))"
    r"|(?:(?:it|that)(?:'s| is| should be)|I meant) (?=[^\w\s]*\d))"
)
_AMONG_WORDS = re.compile(
    r"(?:(?>The .*? is:? )|[A-Za-z' ]{3,}+[:,]? ?|Rs\. ?)?([^A-Za-z ].*?)(?: [A-Za-z][A-Za-z' -]{3,}+)?"
)
_CLASS = r"(?:multiples?|powers|a power|square root|divisors|none) of|divisible by|except"  # "powers of 2" is not 2
_QUALIFIER = re.compile(
    r"(?i)\b(?:not?|least|most|(?:than|over|under|up to|above|below)(?= ?[^A-Za-z ]|$)"
    r"|negative|minus|plus|or|maybe|perhaps|possibly|wrong"
    r"|incorrect|half|halves|thirds?|fourths?|tenths|squared|cubed|factorial|hundred|thousand|\w+illion"
    rf"|{_CLASS})\b"
)


@lru_cache(maxsize=1024)
def reference_answer(reference: str) -> str:
    """The reference itself, unless it is a worked solution or a sentence. Empty if that holds no answer."""
    words = len(re.findall(r"(?<![\\{A-Za-z])[A-Za-z]{2,}\b", re.sub(r"\\text\w*\{[^{}]*\}", "", reference)))
    kinds: tuple[Kind, ...] = ("number", "letter", "text")
    if marked := next(filter(None, (_marked(reference, kind) for kind in kinds)), None):
        return marked[0]
    if _BOX.search(reference) or reference.endswith("####"):
        return ""
    if is_value(reference, "number") or (words <= 2 and not re.search(r"\bis\b|\w\s*\n\W*\w", reference)):
        return reference
    is_short = words <= (20 if re.search(r"[=$\\]", reference) else 8)
    if is_short and re.search(rf"{_CLASS}|\bis\b[^.]*(?:,| and) \w+ is\b", reference):
        return reference
    return next(iter(_unmarked(reference, "number")), reference if is_short else "")


def final_answers(reply: str, reference: str) -> list[str]:
    """The readings of the reply's one final answer. Of the reference, only its kind is used."""
    kind: Kind = "number" if is_value(reference, "number") else "text"
    if choice(reference)[0] and not choice(reference)[1] and not reference.islower():
        kind = "letter"
    marked = _marked(reply, kind)
    return _unmarked(reply, kind) if marked is None else marked


def _marked(reply: str, kind: Kind) -> list[str] | None:
    """What the last box, tag or statement gives. None if there is none."""
    boxes, tags = _without_sequel(reply, list(_boxes(reply)), kind), _tags(reply)
    end, found = 0, None
    if tags and not (boxes and boxes[-1].start > tags[-1].start):
        readings = [_tagged(tag.value, kind) for tag in linked(reply, tags, len(tags) - 1)]
        end, found = tags[-1].end, [", ".join(each[0] for each in readings if each)] if readings[1:] else readings[0]
    elif boxes:
        end, found = boxes[-1].end, _boxed(reply, boxes, kind)
    for statement in reversed(list(_STATEMENT.finditer(reply, end))[-MAX_MARKERS:]):
        sentence = _SENTENCE.match(reply, statement.end(), statement.end() + MAX_CHARACTERS)
        if sentence is None or not (stated := _declared(reply, statement, sentence, kind)):
            continue
        is_corrected = CORRECTION.search(reply, end, statement.start())
        if found and (kind == "text" or not (is_corrected or _overrides(found[0], statement, sentence[1], kind))):
            continue
        end, found = sentence.end(), stated
        break
    if found and (retraction := _RETRACTION.match(reply, end)):
        return _unmarked(reply[retraction.end() :], kind)
    return found


def _declared(reply: str, statement: re.Match[str], sentence: re.Match[str], kind: Kind) -> list[str]:
    """The answer in the sentence after "the answer is" or a label, unless that is supposed, or begins the working."""
    lead = reply[max(statement.start() - 200, 0) : statement.start()]
    if _SUPPOSITION.search(lead[-40:]) or ("would" in statement[0] and re.search(r"(?i)\bif\b[^.\n]*\Z", lead)):
        return []
    if statement["hashes"] and _is_a_heading(reply, sentence, kind):
        return []
    if _LIST.match(reply, statement.end()):
        return []
    is_a_label = statement["heading"] or statement[0].endswith(":")
    # "Answer:" at the start of a reply may introduce all the working.
    concludes = (
        statement["final"] or "**" in sentence[1] or re.search(r"\d", lead) or _EXPLANATION.match(reply, sentence.end())
    )
    return _stated(sentence[1], kind) or (_unmarked(sentence[1], kind) if is_a_label and concludes else [])


def _overrides(boxed: str, statement: re.Match[str], sentence: str, kind: Kind) -> bool:
    """Whether a statement after a box gives another answer. Most repeat the box, often less exactly or in prose."""
    is_firm, plain = any(statement.groupdict().values()), _without_markdown(sentence)
    if kind == "letter":
        return is_firm or not choice(boxed)[0]
    if is_value(plain, kind):
        return is_firm and not _is_letter(plain) and not restates(boxed, plain)
    values = values_in(sentence, kind)
    return is_firm and boxed.isdigit() and len(values) == 1 and not restates(boxed, values[0].value)


def _without_sequel(reply: str, boxes: list[Span], kind: Kind) -> list[Span]:
    r"""Without a last box that only adds to the one before: its choice's letter or value, or ", not \boxed{12}"."""
    if len(boxes) < 2 or not boxes[-1].value or CORRECTION.search(gap := reply[boxes[-2].end : boxes[-1].start]):
        return boxes
    letter, value = (boxes[-2], boxes[-1]) if kind == "letter" else (boxes[-1], boxes[-2])
    is_other_kind = _is_letter(letter.value) and not choice(value.value)[0]
    return boxes[:-1] if is_other_kind or re.fullmatch(r"\W*(?:and )?not\W*", gap) else boxes


def _is_letter(value: str) -> bool:
    letter, option = choice(value)
    return bool(letter) and not option and letter in value


def _boxed(reply: str, boxes: list[Span], kind: Kind) -> list[str]:
    """The last box with those linked to it; then, as an answer in parts, all the boxes since the last correction."""
    if not boxes[-1].value:
        return []
    boxes = [box._replace(value=_without_words(box.value)) if kind == "number" else box for box in boxes]
    group = linked(reply, boxes, len(boxes) - 1)
    first, last = group[0], group[-1]
    beside = [(span, first) for span in values_in(reply, kind, max(first.start - 100, 0), first.start)[-1:]]
    beside += [(last, span) for span in values_in(reply, kind, last.end, last.end + 100)[:1]]
    for left, right in beside:
        other = left if right is first else right
        # With a unit, it is the same amount again: "120 minutes, or 2 hours".
        if prose.link(reply, left, right) == "or" and r"\text" not in other.value:
            group.append(other)
    corrected = max((found.start() for found in CORRECTION.finditer(reply, 0, last.start)), default=0)
    parts = [box for box in boxes if box.start >= corrected and box.value]
    # A summary at the end may box each part again, and leave out the boxes of the working.
    summary = max((found.start() for found in _STATEMENT.finditer(reply, 0, last.start)), default=0)
    lists = [parts, list({box.value: box for box in parts}.values()), [box for box in parts if box.start > summary]]
    readings = [as_list(reply, each) for each in [group, *(each for each in lists if len(each) > len(group))]]
    if [span.start < first.start for span in group[1:]] == [True] and re.search(r"= ?\Z", before(reply, first.start)):
        readings.append(first.value)  # the box chooses a root: "x = -1 or x = \boxed{3}"
    if reply.endswith("%", 0, last.end):  # the sign stands outside the box
        readings.append(readings[0].rstrip("\\% "))
    return list(dict.fromkeys(readings))


def _tagged(content: str, kind: Kind) -> list[str]:
    return _marked(content, kind) or _stated(content[:MAX_CHARACTERS], kind) or _unmarked(content, kind)


def _stated(sentence: str, kind: Kind) -> list[str]:
    """The value that a sentence begins with."""
    plain = _without_markdown(sentence)
    if kind == "text":
        head = re.split(r"(?i),? (?:because|since|as|which) |(?:(?<=^yes)|(?<=^no))[,.] (?!or\b|no\b|yes\b)", plain)[0]
        return [head, plain] if plain else []
    if is_value(plain, kind):
        return [plain]
    spans = values_in(sentence, kind)
    if not spans or not _LEAD_IN.fullmatch(sentence[: spans[0].start][:100]):
        return []
    if spans[1:] and sentence[spans[0].end : spans[1].start] == " to ":  # a range
        return [as_list(sentence, spans[:2])]
    index = 0
    while spans[index + 1 :] and sentence[spans[index].end : spans[index + 1].start].strip() == "=":
        index += 1
    return _readings(sentence, spans, index)


def _unmarked(text: str, kind: Kind) -> list[str]:
    text = text.strip()[-MAX_CHARACTERS:]
    if is_value(plain := _without_markdown(text), kind):
        return [plain]
    spans = values_in(text, kind)
    found = _readings(text, spans, prose.conclusion(text, spans)) if spans else []
    return found or _stated(text, kind) if kind == "text" else found


def _readings(text: str, spans: list[Span], index: int) -> list[str]:
    """Two values may be a list, or belong to two clauses: "after day 3, 58 remain"."""
    group = linked(text, spans, index)
    may_be_clauses = len(group) == 2 and prose.link(text, *group) == "and" and re.match(r" \w", text[group[1].end :])
    is_a_range = before(text, group[0].start).lower().endswith("between ")
    return [as_list(text, group), *([spans[index].value] if may_be_clauses and not is_a_range else [])]


def _boxes(text: str) -> Iterator[Span]:
    """The outermost boxes. One that is cut off is empty."""
    end = 0
    for box in list(_BOX.finditer(text))[-MAX_MARKERS:]:
        if box.start() < end:
            continue
        if box[0].startswith("<"):
            content, closing, _ = text[box.end() :].partition("<|end_of_box|>")
            content, end = (content, box.end() + len(content + closing)) if closing else ("", box.end())
        elif text.startswith("{", box.end()):
            content, end = _braced(text, box.end())
        else:
            bare = re.match(r"-?[\d.]*\d|\([^()]*\)", text[box.end() : box.end() + 100])
            if not bare:  # the command's name, in a sentence about it
                continue
            content, end = bare[0], box.end() + bare.end()
        if after := _AFTER_A_BOX.match(text, end):
            content, end = content + (after[1] or ""), after.end()
        if not _is_a_mention(text, box.start(), content):
            yield Span(box.start(), end, content.strip())


def _braced(text: str, start: int) -> tuple[str, int]:
    """The content of the braces that open at `start`, and their end. Nothing, if they never close."""
    depth = 0
    for found in _BRACE.finditer(text, start, start + 5 * MAX_CHARACTERS):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if not depth:
            return text[start + 1 : found.start()], found.end()
    return "", start + 1


def _tags(text: str) -> list[Span]:
    """The last may be open, since a stop token is not part of the text."""
    found = list(_TAG.finditer(text))[-MAX_MARKERS:]
    return [Span(*tag.span(), tag[1].strip()) for tag in found if not _is_a_mention(text, tag.start(), tag[1])]


def _is_a_mention(text: str, start: int, content: str) -> bool:
    r"""As in "I will put it in \boxed{}"."""
    return bool(_PLACEHOLDER.fullmatch(content[:100]) and _MENTION.search(before(text, start)))


def _is_a_heading(text: str, sentence: re.Match[str], kind: Kind) -> bool:
    """Tells Markdown's `#### 2. Add them` from GSM8K's `#### 2`."""
    rest, _, following = text[sentence.end() :].partition("\n")
    return bool(rest.strip(". *") or (following.strip() and not is_value(_without_markdown(sentence[1]), kind)))


def _without_words(content: str) -> str:
    r"""The value of `\text{Total: } 5 \text{ T-shirts}`. The words of `\text{more than } 5` stay."""
    if len(content) > MAX_CHARACTERS or is_value(content, "number"):
        return content
    found = _AMONG_WORDS.fullmatch(plain_text(content))
    return found[1] if found and not _QUALIFIER.search(found[0]) and is_value(found[1], "number") else content


def _without_markdown(text: str) -> str:
    return re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])|</answer>|^[*_]+|[*_]+$|(?<=\d)!$", "", text.strip()).strip()
