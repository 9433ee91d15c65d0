"""The linear recurrence of `ScanInputs` in plain torch, for any device: in chunks, or for one token of each segment."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollgrad.models.recurrence.segments import Chunks, Segments
from rollgrad.native.scan import ScanInputs

_CHUNK = 64
_PER_KEY_CHUNK = 16  # where each row of a state has its own decay, so has each pair of a chunk's tokens


def scan_plainly(inputs: ScanInputs, segments: Segments, initial: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 outputs and each segment's last state, from `initial` of [segments, heads, key dim, value dim]."""
    if segments.are_single:
        return _step(inputs, initial)
    chunks = segments.chunks(_CHUNK if inputs.log_decay.shape[2] == 1 else _PER_KEY_CHUNK)

    def run(first: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(first.device.type, enabled=False):
            return _in_chunks(inputs.with_tensors(*tensors), chunks, first)

    tensors, inputs = inputs.tensors, inputs.with_tensors(*(initial.new_empty(0) for _ in inputs.tensors))
    # Checkpointed, as what it would save is some ten times the size of its inputs.
    return checkpoint(run, initial, *tensors, use_reentrant=False, preserve_rng_state=False)


def queries_and_keys(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """In float32, normalized and scaled, and with one for each head of the values."""
    pair = [x.float() for x in (inputs.query, inputs.key)]
    if inputs.normalizes:
        pair = [x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in pair]
    repeats = inputs.value.shape[1] // inputs.key.shape[1]
    query, key = (x[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for x in pair)
    return query * inputs.scale, key


def _step(inputs: ScanInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    (query, key), update = queries_and_keys(inputs), inputs.value.float()
    state = state * inputs.log_decay.float().exp()[..., None]
    with torch.autocast(state.device.type, enabled=False):
        if inputs.beta is not None:
            update = (update - (key[:, :, None] @ state)[:, :, 0]) * inputs.beta[..., None]
        state = state.addcmul(key[..., None], update[:, :, None])
        return (query[:, :, None] @ state)[:, :, 0], state


def _in_chunks(inputs: ScanInputs, chunks: Chunks, initial: Tensor) -> tuple[Tensor, Tensor]:
    """Within a chunk the tokens attend to each other, and only the state passes from one chunk to the next.

    The delta rule's updates in a chunk solve a triangular system (Yang et al., 2024, arXiv:2406.06484).
    """

    def chunked(x: Tensor) -> Tensor:
        """[chunks, heads, size, d]. The zeros past a segment's end leave its state as it is."""
        return F.pad(x.float(), (0, 0, 0, 0, 0, 1))[chunks.tokens].transpose(1, 2)

    query, key, value, log_decay = map(chunked, (*queries_and_keys(inputs), inputs.value, inputs.log_decay))
    total, size = log_decay.cumsum(2), query.shape[2]
    later = torch.ones(size, size, dtype=torch.bool, device=query.device).triu(1)[..., None]
    between = (total[:, :, :, None] - total[:, :, None]).masked_fill(later, -torch.inf).exp()

    def scores(x: Tensor) -> Tensor:
        if between.shape[4] == 1:
            return (x @ key.mT) * between[..., 0]
        return ((between * key[:, :, None]) @ x[..., None])[..., 0]

    readers = key[..., :0]  # times the state before the chunk, what the delta rule takes from each update
    if inputs.beta is not None:
        beta = chunked(inputs.beta[..., None])
        known = torch.cat([value, key * total.exp()], 3) * beta
        solved = torch.linalg.solve_triangular(scores(key * beta), known, upper=False, unitriangular=True)
        value, readers = solved.split([value.shape[3], key.shape[3]], 3)
    last = total[:, :, -1:]
    parts = (query * total.exp(), (key * (last - total).exp()).mT, value, readers, scores(query), last.exp().mT)

    state, outputs, finished = initial[chunks.order], [], list[Tensor]()
    for queries, keys, updates, reader, weights, decay in zip(*(x.split(chunks.counts) for x in parts), strict=True):
        state, ended = state.split([len(keys), len(state) - len(keys)])
        finished.insert(0, ended.clone())  # as a view, even an empty one, would keep this step's states
        updates = updates if inputs.beta is None else updates - reader @ state
        outputs.append(queries @ state + weights @ updates)
        state = decay * state + keys @ updates
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1)[chunks.places]
    return output, torch.cat([state, *finished])[chunks.order.argsort()]
