"""A snapshot of the weights, and its transfer through a folder that the servers can read."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollgrad.engines.vllm.server import Server
from rollgrad.errors import UserError
from rollgrad.event_loop import gather_or_cancel, to_daemon_thread

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "backbone.embeddings.weight")
_HEAD_FILE = "tied-head.safetensors"
_FLOAT32_MATRICES = re.compile(r"router|(^|\.)gate\.|A_log")  # a 16-bit server may keep these wide, and any vector


@dataclass(frozen=True)
class Snapshot:
    """The trainer's weights at one version, ready to be sent."""

    version: int
    folder: Path | None  # files: a checkpoint or an adapter. The pool may add to it, and needs it until the next sync
    tensors: Iterable[tuple[str, Tensor]] | None  # nccl: under their checkpoint names, without a tied head
    shapes: Mapping[str, tuple[torch.Size, torch.dtype]] | None  # nccl: of `tensors`, in their order
    probe_ids: tuple[int, ...]  # the pool's
    probe_logprobs: tuple[float, ...]  # the trainer's raw log-probs of probe_ids[1:]


def in_dtype(weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Copies of the weights, with the large ones rounded as a server of this dtype would round them."""
    for name, weight in weights:
        narrows = weight.is_floating_point() and weight.ndim > 1 and not _FLOAT32_MATRICES.search(name)
        yield name, weight.detach().to(dtype if narrows else weight.dtype, copy=True)


class CheckpointTransfer:
    """Has the servers reload all their weights from the snapshot's folder."""

    def __init__(self, servers: Sequence[Server]) -> None:
        self._servers = servers

    async def send(self, snapshot: Snapshot, label: str) -> None:
        folder = _folder(snapshot)
        await to_daemon_thread(lambda: _add_tied_head(folder))
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await gather_or_cancel(_load(server, "/collective_rpc", body, folder) for server in self._servers)

    async def release(self) -> None:
        pass


class AdapterTransfer:
    """Loads a LoRA adapter under a new name at each sync, so that a server cannot answer with an older one."""

    def __init__(self, servers: Sequence[Server]) -> None:
        self._servers = servers
        self._loaded: str | None = None

    async def send(self, snapshot: Snapshot, label: str) -> None:
        folder = _folder(snapshot)
        await self.release()
        self._loaded = label
        body = {"lora_name": label, "lora_path": str(folder)}
        await gather_or_cancel(_load(server, "/v1/load_lora_adapter", body, folder) for server in self._servers)

    async def release(self) -> None:
        if self._loaded:
            body = {"lora_name": self._loaded}
            await gather_or_cancel(
                server.call("/v1/unload_lora_adapter", body, allow=[404]) for server in self._servers
            )
            self._loaded = None


async def _load(server: Server, path: str, body: object, folder: Path) -> None:
    try:
        await server.call(path, body)
    except UserError as error:
        if "already been loaded" not in str(error):  # by a try whose reply was lost
            raise UserError(f"{error}\nIt was to read {folder}. If it cannot, set rollout.vllm.folder.") from None


def _folder(snapshot: Snapshot) -> Path:
    if snapshot.folder is None:
        raise ValueError("transfer=files needs the snapshot's folder.")
    return snapshot.folder.absolute()


def _add_tied_head(folder: Path) -> None:
    """vLLM may hold a tied head as a packed copy, which it renews only if the files name the head too."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    flags = [part.get("tie_word_embeddings") for part in (config, config.get("text_config") or {})]
    if False in flags and True not in flags:
        return
    files = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as weights:
            files.update(dict.fromkeys(weights.keys(), file))
    embeddings = [name for name in files if name.endswith(_EMBEDDINGS)]
    if len(embeddings) != 1 or any(name.endswith("lm_head.weight") for name in files):
        return  # if a head then stays old, the probe says so
    head = "language_model.lm_head.weight" if embeddings[0].startswith("language_model.") else "lm_head.weight"
    with safe_open(files[embeddings[0]], "pt") as weights:
        save_file({head: weights.get_tensor(embeddings[0])}, folder / _HEAD_FILE, {"format": "pt"})
    shutil.copymode(folder / "config.json", folder / _HEAD_FILE)  # the servers may run as another user
    index_file = folder / "model.safetensors.index.json"
    if index_file.exists():  # vLLM then reads only the files that it lists
        index = json.loads(index_file.read_text(encoding="utf-8"))
        index["weight_map"][head] = _HEAD_FILE
        index_file.write_text(json.dumps(index), encoding="utf-8")
