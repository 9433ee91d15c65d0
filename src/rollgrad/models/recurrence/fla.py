"""Scans on CUDA with flash-linear-attention's Triton kernels, where that package is installed."""

import logging
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from rollgrad import fast_paths
from rollgrad.errors import first_line
from rollgrad.hardware import is_out_of_memory
from rollgrad.models.recurrence.scan import queries_and_keys, scan_plainly
from rollgrad.models.recurrence.segments import Segments
from rollgrad.native.scan import ScanInputs
from rollgrad.records.tensors import to_device

log = logging.getLogger(__name__)


def scan(inputs: ScanInputs, segments: Segments, initial: Tensor) -> tuple[Tensor, Tensor]:
    """As `scan_plainly`, which it falls back on."""
    if initial.is_cuda and torch.is_autocast_enabled("cuda") and fast_paths.is_enabled("flash_linear_attention"):
        shapes = tuple(x.shape[1:] for x in inputs.tensors)
        if _agrees(initial.device, shapes, inputs.normalizes):
            fast_paths.used.add("flash_linear_attention")
            return _scan(inputs, segments, initial)
    return scan_plainly(inputs, segments, initial)


def _scan(inputs: ScanInputs, segments: Segments, initial: Tensor) -> tuple[Tensor, Tensor]:
    """In bfloat16, with float32 states."""
    query, key, log_decay = inputs.query, inputs.key, inputs.log_decay.float().squeeze(2)
    options: dict[str, Any] = {"scale": inputs.scale, "initial_state": initial.contiguous(), "output_final_state": True}
    if inputs.beta is None:
        rule, (query, key), options["scale"] = "simple_gla", queries_and_keys(inputs), 1.0
    else:
        rule = "gated_delta_rule" if log_decay.ndim == 2 else "kda"
        options["use_qk_l2norm_in_kernel"] = inputs.normalizes
    tensors = {"q": query.bfloat16(), "k": key.bfloat16(), "v": inputs.value.bfloat16(), "g": log_decay}
    tensors |= {} if inputs.beta is None else {"beta": inputs.beta.bfloat16()}
    is_step = bool(segments.are_single) and not torch.is_grad_enabled()  # the recurrent kernels have no backward pass
    if not is_step:
        options["cu_seqlens"], options["cu_seqlens_cpu"] = segments.cu_seqlens
    kernel = getattr(import_module(f"fla.ops.{rule}"), f"{'fused_recurrent' if is_step else 'chunk'}_{rule}")
    # A step is a batch of single tokens, and anything else one row of them all.
    output, last = kernel(**{name: x.unsqueeze(int(is_step)).contiguous() for name, x in tensors.items()}, **options)
    return output.squeeze(int(is_step)), last


@cache
def _agrees(device: torch.device, shapes: tuple[torch.Size, ...], normalizes: bool) -> bool:
    """Whether the kernels run for these shapes and match plain torch: in chunks with gradients, and in a step."""
    if not find_spec("fla"):
        log.info("This model's recurrent layers run in plain torch. For faster ones: pip install 'rollgrad[fla]'.")
        return False
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return to_device(torch.randn(shape, generator=generator).bfloat16().float(), device)

    def results(segments: Segments) -> list[list[Tensor]]:
        query, key, value, decay, *beta = (noise(segments.starts[-1], *shape) for shape in shapes)
        tensors = query, key / key.shape[2] ** 0.5, value, -decay.sigmoid() / 4, *(x.sigmoid() for x in beta)
        inputs = ScanInputs(query, key, value, decay, scale=0.5, normalizes=normalizes).with_tensors(*tensors)
        initial = noise(len(segments.lengths), *inputs.state_shape)
        leaves, grads = [x.requires_grad_() for x in (*tensors, initial)], (noise(*value.shape), noise(*initial.shape))
        both = [[x.float() for x in run(inputs, segments, initial)] for run in (_scan, scan_plainly)]
        return [
            [*each, *torch.autograd.grad(each, leaves, grads)] if torch.is_grad_enabled() else each for each in both
        ]

    # Its own hooks, as this may run inside a checkpointed layer, which must save the same tensors every time.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    try:
        for lengths, has_gradient in (([70, 1, 9], True), ([1, 1], False)):
            with torch.set_grad_enabled(has_gradient), unhooked:
                pairs = zip(*results(Segments(lengths, device)), strict=True)
                if not all((fast - plain).norm() <= 0.03 * plain.norm() for fast, plain in pairs):
                    raise ArithmeticError("its results differ")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.warning("flash-linear-attention failed its check (%s). Scans run in plain torch.", first_line(error))
        return False
    return True
