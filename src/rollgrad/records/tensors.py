"""Applies a function to every tensor in a record of per-token tensors, and copies tensors to a device."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[..., Any], record: Any, *others: Any) -> Any:
    """`record` is a tensor, or dataclasses and mappings of them. `others` have its shape and give further arguments."""
    if isinstance(record, Tensor):
        return function(record, *others)
    if isinstance(record, Mapping):
        return {key: map_tensors(function, value, *(other[key] for other in others)) for key, value in record.items()}
    if is_dataclass(record) and not isinstance(record, type):
        values = ({field.name: getattr(each, field.name) for field in fields(record)} for each in (record, *others))
        return replace(record, **map_tensors(function, *values))
    return record


def to_device(values: Any, device: torch.device) -> Tensor:
    """A tensor, or lists of numbers, on the device. A plain copy from the host would wait for all queued work."""
    tensor = torch.as_tensor(values)
    # Only from the host: in the other direction the result could be read before it has arrived.
    return tensor.to(device, non_blocking=tensor.is_cpu)
