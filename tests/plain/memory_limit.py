"""A device that runs out of memory."""

import weakref
from contextlib import contextmanager

import torch


@contextmanager
def memory_for(elements):
    """Runs out of memory once autograd holds more than this many elements of activations."""
    held = 0

    class Saved:
        def __init__(self, tensor):
            nonlocal held
            self.tensor = tensor.detach()
            size = (
                0 if isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter) else tensor.numel()
            )
            if held + size > elements:
                raise torch.OutOfMemoryError("out of memory")
            held += size
            weakref.finalize(self, release, size)

    def release(size):
        nonlocal held
        held -= size

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        yield
