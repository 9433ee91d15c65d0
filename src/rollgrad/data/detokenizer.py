"""Turns token ids back into text."""

from collections.abc import Sequence
from typing import Any

_CONTEXT = 4  # tokens: enough for the bytes of a character, and for a tokenizer to keep a leading space


class Detokenizer:
    """Decodes ids, special tokens included. Without a tokenizer it shows them as `[id]`."""

    def __init__(self, tokenizer: Any | None) -> None:
        self._tokenizer = tokenizer
        self._last_id = -1 if tokenizer is None else max(tokenizer.get_vocab().values())
        self._word = [] if tokenizer is None else tokenizer.encode("a", add_special_tokens=False)

    def __call__(self, ids: Sequence[int]) -> str:
        if self._tokenizer is None:
            return "".join(f"[{token}]" for token in ids)
        # A head may have more rows than the tokenizer has ids. Those are sampled and trained, and have no text.
        known = [token for token in ids if token <= self._last_id]
        return self._tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def continuation(self, ids: Sequence[int]) -> str:
        """The text of ids that follow others. At the start of a text, SentencePiece would drop a leading space."""
        word, text = self(self._word), self([*self._word, *ids])
        return text[len(word) :] if text.startswith(word) else self(ids)

    def token_texts(self, ids: Sequence[int], before: Sequence[int]) -> list[str]:
        """The text of each token. A character of several tokens goes to the last of them."""
        every, texts = [*before[-_CONTEXT:], *ids], []
        done = len(every) - len(ids)
        for end in range(done + 1, len(every) + 1):
            start = max(done - _CONTEXT, 0)
            text = self(every[start:end])
            if text.endswith("\ufffd") and end - done < _CONTEXT and end < len(every):
                texts.append("")
            else:
                texts.append(text[len(self(every[start:done])) :])
                done = end
        return texts
