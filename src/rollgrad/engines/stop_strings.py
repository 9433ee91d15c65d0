"""Rules out stop strings from the cached text of each token, so that the tokenizer is rarely called while sampling."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerFast

_PARTIAL = "\ufffd"  # what a token decodes to if it holds only some of a character's bytes


class TokenTexts(dict[int, str]):
    """The text of each token on its own, without spaces, decoded when it is first needed.

    Only for a tokenizer that `decodes_piecewise`.
    """

    def __init__(self, detokenize: Callable[[Sequence[int]], str]) -> None:
        self._detokenize = detokenize

    def __missing__(self, token: int) -> str:
        text = self[token] = self._detokenize([token]).replace(" ", "")
        return text


class StopFilter:
    """Says which stop strings some ids may hold. It never misses one, and the tokenizer confirms the rest."""

    def __init__(self, stops: Sequence[str], texts: TokenTexts) -> None:
        self._text_of = texts.__getitem__
        # An empty text is in every text. Beside a bad byte, SentencePiece decodes sound ones to _PARTIAL too.
        self._whole = [("" if _PARTIAL in stop else stop.replace(" ", ""), stop) for stop in stops]
        self._ascii = [(_ascii(text), stop) for text, stop in self._whole]

    def candidates(self, ids: Sequence[int]) -> list[str]:
        text, sought = "".join(map(self._text_of, ids)), self._whole
        if _PARTIAL in text:  # these bytes may join up to any character but an ASCII one
            text, sought = _ascii(text), self._ascii
        return [stop for part, stop in sought if part in text]


def decodes_piecewise(tokenizer: Any) -> bool:
    """Whether its text is that of its tokens end to end, apart from spaces and characters that span tokens.

    That holds for byte-level BPE and for SentencePiece. A decoder that can rewrite text across tokens does not count.
    """
    if any(getattr(type(tokenizer), f, None) is not getattr(PreTrainedTokenizerFast, f) for f in ("decode", "_decode")):
        return False
    if (decoder := tokenizer.backend_tokenizer.decoder) is None:
        return True
    try:
        state = json.loads(decoder.__getstate__())
    except Exception:  # tokenizers raises no narrower type for a decoder that is written in Python
        return False
    kinds = [step["type"] for step in state.get("decoders", [state]) if not _changes_only_spaces(step)]
    return kinds in ([], ["Fuse"], ["ByteLevel"], ["ByteFallback"], ["ByteFallback", "Fuse"])


def _changes_only_spaces(step: dict[str, Any]) -> bool:
    if step["type"] == "Replace":
        return step["content"] == " " and step["pattern"] == {"String": "\u2581"}
    return step["type"] == "Metaspace" or (step["type"] == "Strip" and step["content"] == " ")


def _ascii(text: str) -> str:
    return text.encode("ascii", "ignore").decode()
