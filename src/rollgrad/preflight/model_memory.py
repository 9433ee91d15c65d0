"""The bytes that one model's weights and activations take, from its spec alone."""

import torch

from rollgrad.models.quantization import NF4_BYTES
from rollgrad.models.spec import ModelSpec


def frozen_bytes(model: ModelSpec, dtype: torch.dtype, *, quantized: bool = False) -> int:
    """Of the base's weights, when they are frozen and `dtype` is the arithmetic's."""
    in_4_bits = model.linear * (quantized or model.is_4bit)
    unrounded = model.embeddings + model.towers * (not in_4_bits)
    matrices = model.base - unrounded - in_4_bits
    narrowest = min(model.stored_bytes, dtype.itemsize)
    return int(NF4_BYTES * in_4_bits + narrowest * matrices + model.stored_bytes * unrounded)


def layer_bytes(model: ModelSpec, dtype: torch.dtype) -> int:
    """What one layer saves of one token for the backward pass."""
    # The norms' inputs are float32. In bfloat16 each of the five matmuls that follow a norm has its own cast input.
    normed = (2 if dtype == torch.float32 else 5) * model.hidden
    attention = 2 * model.query_elements + model.kv_elements + model.head_norm_elements
    return 4 * model.norms * model.hidden + dtype.itemsize * (normed + attention + model.mlp_elements)


def fsdp_bytes(model: ModelSpec, dtype: torch.dtype, *, trains: bool) -> int:
    """What FSDP holds beside the shards: the embeddings and towers, which stay gathered, two layers, and buffers."""
    is_full = trains and model.is_full
    gathered = dtype.itemsize if is_full else min(model.stored_bytes, dtype.itemsize)
    root = model.embeddings + model.towers
    layer = (model.weights - root) // model.layers
    weights = gathered * (root + max(root, 3 * layer))
    # A whole gradient, and its float32 copy for the reduce-scatter.
    return weights + is_full * (gathered + 4) * (root - model.frozen_towers + layer)


def widened_bytes(model: ModelSpec, dtype: torch.dtype, *, quantized: bool = False) -> int:
    """The one weight at a time that is converted for its matmul."""
    is_converted = quantized or model.is_4bit or model.stored_bytes != dtype.itemsize
    return dtype.itemsize * model.largest_weight * is_converted
