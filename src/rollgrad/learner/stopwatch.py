"""Times the phases of a step without making the host wait for the device."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """Adds up seconds by name. On a GPU they are the device's own, between CUDA events."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds = Counter[str]()
        self._events: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        if self._device.type == "cuda":
            start = self._record()
            yield
            self._events.append((name, start, self._record()))
        else:
            started = time.perf_counter()
            yield
            self._seconds.update({name: time.perf_counter() - started})

    def seconds(self) -> dict[str, float]:
        """The totals so far. It syncs the host once."""
        events, self._events = self._events, []
        if events:
            events[-1][2].synchronize()
        for name, start, end in events:
            self._seconds.update({name: start.elapsed_time(end) / 1000})
        return dict(self._seconds)

    def _record(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
