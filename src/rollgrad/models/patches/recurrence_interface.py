"""Plugs a `Recurrence` into a hybrid model, through the functions that transformers' modeling files share by name.

The model is run without a cache, so it calls them as for one whole sequence. The stand-ins take their arguments.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from inspect import getclosurevars, unwrap
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from rollgrad.models.patches.attention_interface import UnsupportedError
from rollgrad.models.patches.functions import modeling_files, patch_functions
from rollgrad.models.recurrence import Recurrence
from rollgrad.native.scan import ScanInputs

RecurrentFunctions = Sequence[tuple[str, str]]  # by file and name
_MASK = "create_recurrent_attention_mask"


def find_recurrent_functions(model: nn.Module) -> RecurrentFunctions:
    return [
        (file, name) for file in modeling_files(model) for name in _STAND_INS if hasattr(sys.modules.get(file), name)
    ]


def patch_recurrence(functions: RecurrentFunctions, recurrence: Recurrence) -> AbstractContextManager[None]:
    def call(stand_in: Callable[..., Any], _: object, /, *inputs: Any, **options: Any) -> Any:
        return stand_in(recurrence, *inputs, **options)

    return patch_functions({(file, name): partial(call, _STAND_INS[name]) for file, name in functions})


def reference_recurrence(model: nn.Module) -> AbstractContextManager[None]:
    """For a check: the model's own forward runs transformers' torch code, and no installed kernel that rounds more."""

    def call(original: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        if isinstance(original, nn.Module):  # with the package `kernels` installed, a module is wrapped around it
            original = getclosurevars(type(original).forward).nonlocals.get("func", original)
        return unwrap(original)(*inputs, **options)

    return patch_functions({key: call for key in find_recurrent_functions(model) if key[1] != _MASK})


def _convolve(
    recurrence: Recurrence,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if dilation > 1:
        weight = F.pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
    is_silu = activation in ("silu", "swish")
    out = recurrence.convolve(_only_row(hidden_states).T, weight, bias, silu=is_silu).T[None]
    return out if is_silu or activation is None else ACT2FN[activation](out)


def _delta_rule(
    recurrence: Recurrence,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if initial_state is not None or output_final_state:
        raise UnsupportedError("it keeps a recurrent state of its own")
    query, key, value, g, beta = map(_only_row, (query, key, value, g if g.ndim == 4 else g[..., None], beta))
    inputs = ScanInputs(query, key, value, g, beta, query.shape[2] ** -0.5, use_qk_l2norm_in_kernel)
    return recurrence.scan(inputs).to(query.dtype)[None], None


def _mamba2_scan(
    recurrence: Recurrence,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int = 0,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if initial_states is not None or return_final_states or z is not None:
        raise UnsupportedError("it keeps a recurrent state of its own, or gates inside its scan")
    x, dt = _only_row(hidden_states), _only_row(dt).float()
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)[..., None]
    out = recurrence.scan(ScanInputs(_only_row(C), _only_row(B), x * dt, A[:, None] * dt))
    return (out if D is None else out + D[:, None] * x)[None]


def _only_row(batch: Tensor) -> Tensor:
    if len(batch) != 1:
        raise UnsupportedError("its recurrent layers take another batch than its own tokens")
    return batch.squeeze(0)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    # A packed pass has no padding, and finding that out from its mask would sync the host.
    _MASK: lambda *_, **__: None,
}
