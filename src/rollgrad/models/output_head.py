"""Describes a model's output layer, and what the model does after it, in the terms of `token_stats`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rollgrad.head import Logits
from rollgrad.models.lora import is_mergeable, merged_weight
from rollgrad.models.patches.attention_interface import UnsupportedError
from rollgrad.models.patches.forwards import has_hooks, is_stock


@dataclass(frozen=True)
class HeadForm:
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, layer: nn.Module, hidden: Tensor, dtype: torch.dtype) -> Logits:
        bias = layer.bias
        assert bias is None or isinstance(bias, Tensor)
        return Logits(hidden.to(dtype), merged_weight(layer).to(dtype), bias, self.scale, self.softcap)


def find_head_form(layer: nn.Module | None, own_logits: Callable[[], Tensor]) -> HeadForm:
    """Puts known numbers in the place of the layer's output, and fits what the model's own forward makes of them."""
    if layer is None or has_hooks(layer) or not (is_stock(layer, nn.Linear) or is_mergeable(layer)):
        raise UnsupportedError("its output layer is not a plain linear one")

    def response(make: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        given = []

        def inject(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            given.append(make(torch.empty_like(output, dtype=torch.float32)))
            return given[-1].clone()

        with layer.register_forward_hook(inject), torch.enable_grad():
            logits = own_logits()
        # The injected numbers carry no gradient, so any that arrives comes from a weight or state after the layer.
        if len(given) != 1 or logits.requires_grad or logits.shape != given[0].shape:
            raise UnsupportedError("its logits depend on more than its output layer")
        return given[0].flatten(0, -2), logits.flatten(0, -2)

    tiny, huge = 2.0**-20, 2.0**40
    generator = torch.Generator().manual_seed(0)

    def trial(blank: Tensor) -> Tensor:
        numbers = (6 * torch.rand(blank.shape, generator=generator) - 3).to(blank.device)
        numbers = numbers * numbers.abs().mul(2).exp()  # up to 1,200 either way, most of them small
        numbers.view(-1)[:2] = numbers.new_tensor([tiny, huge])
        return numbers

    given, logits = response(trial)
    slope, ceiling = logits.flatten()[:2].tolist()
    # Seven digits undo the rounding of float32, so that a model with no scale gets exactly 1.
    scale = float(f"{slope / tiny:.7g}")
    scale = 1.0 if abs(scale - 1) < 3e-7 else scale
    form = HeadForm(scale, ceiling if 0 < ceiling < scale * huge / 2 else None)
    fitted = Logits(given, None, None, form.scale, form.softcap).tile(slice(None), slice(None))
    if not torch.allclose(fitted, logits.float(), rtol=1e-5, atol=1e-6):
        raise UnsupportedError("it changes its logits by more than a scale and a soft cap")
    return form
