"""Routed experts as the rollouts file holds them."""

import base64
import math
import zlib
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, StrictInt

from rollgrad.records.routing import RoutedExperts

_MAX_CHOICES = 4096  # for one token, over all routers. The largest models make under 1,000
_Size = Annotated[StrictInt, Field(ge=1)]


class RoutingJson(BaseModel):
    shape: tuple[_Size, _Size, _Size]  # tokens, routers, experts per token
    ids: str  # little-endian int16, compressed with zlib, in base64


def format_routing(routed: RoutedExperts) -> dict[str, Any]:
    packed = zlib.compress(routed.ids.astype("<i2").tobytes(), 1)
    return {"shape": routed.ids.shape, "ids": base64.b64encode(packed).decode()}


def parse_routing(stored: RoutingJson, fewest: int, most: int) -> RoutedExperts:
    """`fewest` and `most` bound the number of tokens. Raises ValueError."""
    tokens, routers, top_k = stored.shape
    if not fewest <= tokens <= most:
        raise ValueError(
            f"`routed_experts` has {tokens:,} rows, and the line needs {fewest:,}. Give one for each token of the "
            "prompt and the completion but the last."
        )
    if routers * top_k > _MAX_CHOICES:
        raise ValueError(f"`routed_experts` has {routers * top_k:,} ids a token, and the limit is {_MAX_CHOICES:,}.")
    try:
        inflater = zlib.decompressobj()
        data = inflater.decompress(base64.b64decode(stored.ids, validate=True), 2 * math.prod(stored.shape) + 1)
        ids = np.frombuffer(data, "<i2").astype(np.int16).reshape(stored.shape)
    except (zlib.error, ValueError):
        ids = None
    if ids is None or not inflater.eof:
        raise ValueError(
            f"`routed_experts` does not hold {tokens} x {routers} x {top_k} ids. docs/rollouts.md gives the format."
        )
    if (wrong := (ids < 0) & (ids != -1).any(-1, keepdims=True)).any():  # a choice of all -1 is unknown
        raise ValueError(f"`routed_experts` holds the id {ids[wrong][0]}. Number the experts from 0.")
    return RoutedExperts(ids)
