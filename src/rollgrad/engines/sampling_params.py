"""How tokens are sampled, and the stopping rules that all engines share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rollgrad.head.sampling import Sampler


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are sampled, and which of them end a completion."""

    sampler: Sampler  # temperature, top-k, top-p and min-p
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    detokenize: Callable[[Sequence[int]], str] | None = None  # needed with stop strings

    def stops(self, ids: list[int]) -> bool:
        """Whether the last id is a stop id, or completes a stop string."""
        if ids[-1] in self.stop_ids:
            return True
        for stop in self.stop_strings:
            assert self.detokenize is not None
            # A token holds at least one byte. The spare ones keep a tokenizer from trimming a leading space.
            if stop in self.detokenize(ids[-len(stop.encode()) - 4 :]):
                return True
        return False
