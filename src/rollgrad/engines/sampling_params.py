"""How tokens are sampled, and the stopping rules that all engines share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rollgrad.engines.stop_strings import StopFilter, TokenTexts
from rollgrad.head.sampling import Sampler


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are sampled, and which of them end a completion."""

    sampler: Sampler  # temperature, top-k, top-p and min-p
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    detokenize: Callable[[Sequence[int]], str] | None = None  # needed with stop strings
    token_texts: TokenTexts | None = field(default=None, compare=False, repr=False)  # saves most calls of `detokenize`

    def stops(self, ids: list[int]) -> bool:
        """Whether the last id is a stop id, or completes a stop string."""
        if ids[-1] in self.stop_ids:
            return True
        stops: Sequence[str] = self.stop_strings
        if stops and self._filter:
            stops = self._filter.candidates(ids[-self._longest_window :])
        for stop in stops:
            assert self.detokenize is not None
            if stop in self.detokenize(ids[-_window(stop) :]):
                return True
        return False

    @cached_property
    def _filter(self) -> StopFilter | None:
        return None if self.token_texts is None else StopFilter(self.stop_strings, self.token_texts)

    @cached_property
    def _longest_window(self) -> int:
        return max(map(_window, self.stop_strings))


def _window(stop: str) -> int:
    """How many ids are searched. Each holds a byte, and the spare ones keep a tokenizer from trimming a space."""
    return len(stop.encode()) + 4
