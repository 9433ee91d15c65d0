"""Keeps the weights of reference models in host memory between their uses."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from rollgrad.models import LanguageModel
from rollgrad.models.sharding.fsdp import local_tensor
from rollgrad.parallel import TensorShard


class OffloadedWeights:
    """Frozen weights whose device memory is allocated only inside `on_device`. They are never copied back.

    It frees a weight's storage and leaves the tensor as it is, because FSDP holds views of its shards.
    """

    def __init__(self, frozen: Iterable[LanguageModel] = (), trained: Iterable[LanguageModel] = ()) -> None:
        """Offloads the weights of `frozen`, except those that it shares with `trained`, as under LoRA."""
        shared = {_address(weight) for model in trained for weight in model.module.parameters()}
        self._host: dict[Tensor, tuple[Tensor, int]] = {}  # with the size of its storage, which FSDP may have padded
        for weight in dict.fromkeys(weight for model in frozen for weight in model.module.parameters()):
            local = local_tensor(weight)
            # A quantized weight may be the very object that the user handed in.
            is_quantized = not weight.is_floating_point() or weight.itemsize == 1
            if is_quantized or not local.numel() or _address(weight) in shared:
                continue
            host = torch.empty(local.shape, dtype=local.dtype, device="cpu", pin_memory=local.is_cuda).copy_(local)
            if local is weight:  # its storage may be that of a model of the user's
                weight.data = torch.empty_like(weight)
            self._host[weight] = host, _storage(weight).nbytes()
            _storage(weight).resize_(0)

    def bytes_of(self, modules: Iterable[nn.Module]) -> int:
        """What `on_device` allocates."""
        return sum(self._host[weight][1] for weight in self._weights_of(modules))

    @contextmanager
    def on_device(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        absent = [weight for weight in self._weights_of(modules) if not _storage(weight).nbytes()]
        try:
            for weight in absent:
                host, size = self._host[weight]
                _storage(weight).resize_(size)
                local_tensor(weight).detach().copy_(host, non_blocking=True)
            yield
        finally:
            for weight in absent:
                _storage(weight).resize_(0)

    def shards(self, model: LanguageModel) -> dict[str, TensorShard]:
        """As `Sharding.shards`, with an offloaded weight's copy on the host: a checkpoint is read into that."""
        shards = model.sharding.shards(model.module)
        hosts = {
            name: self._host[weight][0] for name, weight in model.module.named_parameters() if weight in self._host
        }
        return shards | {name: replace(shards[name], local=host) for name, host in hosts.items()}

    def _weights_of(self, modules: Iterable[nn.Module]) -> list[Tensor]:
        weights = (weight for module in modules for weight in module.parameters()) if self._host else ()
        return [weight for weight in dict.fromkeys(weights) if weight in self._host]


def _storage(weight: Tensor) -> torch.UntypedStorage:
    return local_tensor(weight).untyped_storage()


def _address(weight: Tensor) -> int:
    return _storage(weight).data_ptr()
