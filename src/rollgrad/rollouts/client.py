"""The two engines as the loop uses them: generation is started with the weights of the moment, and awaited later."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from rollgrad.config import Config
from rollgrad.config.schema import SamplingConfig
from rollgrad.engines.builtin.engine import BuiltinEngine
from rollgrad.engines.requests import Decoding
from rollgrad.errors import UserError
from rollgrad.head.sampling import Sampler
from rollgrad.models import LanguageModel
from rollgrad.models.lora import has_adapters
from rollgrad.models.saving import save_model, whole_weights
from rollgrad.models.statistics import model_stats
from rollgrad.parallel import Mesh
from rollgrad.records import Completion, Request, Trajectory, pack
from rollgrad.rollouts.episodes import Dialogue

Groups = list[list[Completion]]
Played = Callable[[], list[Trajectory]]


def sampler_of(settings: SamplingConfig) -> Sampler:
    return Sampler(settings.temperature, settings.top_k, settings.top_p, settings.min_p)


def converse(dialogue: Dialogue, generate: Callable[[Sequence[Request]], Groups], mesh: Mesh) -> list[Trajectory]:
    """Samples what a dialogue asks for, to its end. All the ranks sample, and the first one runs the dialogue."""

    def advance(replies: Any) -> tuple[list[Request], list[Trajectory]]:
        try:
            return dialogue.send(replies), []
        except StopIteration as end:
            return [], end.value

    with closing(dialogue):
        requests, played = mesh.on_rank_zero(partial(advance, None))
        while requests:
            requests, played = mesh.on_rank_zero(partial(advance, generate(requests)))
    return played


class Engine(Protocol):
    """All ranks call it alike, and all get every completion."""

    def start(self, requests: Sequence[Request], decoding: Decoding, version: int) -> Callable[[], Groups]: ...

    def play(self, dialogue: Dialogue, decoding: Decoding, version: int) -> Played:
        """All its turns are sampled from the weights of this moment."""

    def close(self) -> None: ...


class Builtin:
    """It shares the trainer's devices, so it samples at once and nothing overlaps."""

    def __init__(self, policy: LanguageModel, precision: str | None, cache_gb: float | None) -> None:
        self.engine = BuiltinEngine(policy, precision, None if cache_gb is None else int(cache_gb * 2**30))

    def start(self, requests: Sequence[Request], decoding: Decoding, version: int) -> Callable[[], Groups]:
        groups = self.engine.generate(requests, decoding)
        return lambda: groups

    def play(self, dialogue: Dialogue, decoding: Decoding, version: int) -> Played:
        played = converse(dialogue, partial(self.engine.generate, decoding=decoding), self.engine.model.sharding.mesh)
        return lambda: played

    def close(self) -> None:
        pass


class Vllm:
    """The first rank talks to the servers, from a thread that takes its jobs in order while training goes on."""

    def __init__(self, policy: LanguageModel, config: Config, longest: int) -> None:
        self.policy, self.settings, self.mesh = policy, config.rollout.vllm, policy.sharding.mesh
        self._engine: Any = None
        self._overlaps = config.rollout.max_staleness > 0
        self._thread = ThreadPoolExecutor(1, "rollgrad-vllm")
        self._synced: Future[None] | None = None
        self._version: int | None = None
        self._scratch: Path | None = None
        try:
            self._probe_ids: tuple[int, ...] = self.mesh.on_rank_zero(lambda: self._connect(config, longest))
        except BaseException:
            self.close()
            raise

    def start(self, requests: Sequence[Request], decoding: Decoding, version: int) -> Callable[[], Groups]:
        if version != self._version:
            self._send_weights(version)
        job = self._thread.submit(self._generate, self._synced, requests, decoding) if self.mesh.is_rank_zero else None
        return lambda: self.mesh.on_rank_zero(lambda: job.result() if job else [])

    def play(self, dialogue: Dialogue, decoding: Decoding, version: int) -> Played:
        if not self._overlaps:  # then the user's code runs in the main thread, where it can be seeded and interrupted
            played = converse(dialogue, lambda requests: self.start(requests, decoding, version)(), self.mesh)
            return lambda: played
        if version != self._version:
            self._send_weights(version)
        generate = partial(self._generate, self._synced, decoding=decoding)
        job = self._thread.submit(converse, dialogue, generate, Mesh()) if self.mesh.is_rank_zero else None
        return lambda: self.mesh.on_rank_zero(lambda: job.result() if job else [])

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._engine:
            self._engine.close()
        self._thread.shutdown()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _connect(self, config: Config, longest: int) -> tuple[int, ...]:
        from rollgrad.engines.vllm import Served, VllmEngine
        from rollgrad.engines.vllm.completions import check_sampler

        for sampling in (config.sampling, config.eval_sampling):
            check_sampler(sampler_of(sampling))
        module, name = self.policy.module, self.policy.core.name_or_path
        if not name and not self.settings.urls:
            raise UserError(
                "rollout.vllm cannot start a server for a model that is in no folder. Save it, and name that."
            )
        if self.settings.folder:
            Path(self.settings.folder).mkdir(parents=True, exist_ok=True)
        self._scratch = Path(tempfile.mkdtemp(prefix="rollgrad-", dir=self.settings.folder))
        if self.settings.folder:  # the servers may run as another user
            self._scratch.chmod(0o755)
        samplings = (config.sampling, config.eval_sampling)
        served = Served(
            model=name,
            dtype=str(self.policy.dtype).removeprefix("torch."),
            lora_rank=module.peft_config[module.active_adapter].r if has_adapters(module) else None,
            max_length=longest,
            vocabulary=self.policy.profile.vocab_size,
            max_support=max((sampling.top_k for sampling in samplings if sampling.top_k), default=None),
            trust_remote_code=config.model.trust_remote_code,
            log=None,
        )
        self._engine = VllmEngine(self.settings, served)
        return self._engine.probe_ids

    def _send_weights(self, version: int) -> None:
        """Takes the snapshot now, in this thread and on all ranks. Only its delivery waits its turn."""
        folder, tensors = None, {}
        if self.settings.transfer == "files":
            folder = (self._scratch or Path()) / f"version-{version}"
            save_model(self.policy, None, folder)
        else:
            for name, weight in whole_weights(self.policy):
                if self.mesh.is_rank_zero:
                    tensors[name] = weight.to("cpu", self.policy.dtype, copy=True)
        logprobs, earlier, self._version = self._probe_logprobs(), self._version, version
        if self.mesh.is_rank_zero:
            from rollgrad.engines.vllm import Snapshot

            shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
            snapshot = Snapshot(version, folder, tensors.items() or None, shapes or None, self._probe_ids, logprobs)
            self._synced = self._thread.submit(self._sync, snapshot, earlier)

    @torch.no_grad()
    def _probe_logprobs(self) -> tuple[float, ...]:
        ids, policy = self._probe_ids, self.policy
        batch = pack([Trajectory(0, ids[:1], ids[1:])])
        logprobs = model_stats(policy, policy.predict(batch), batch.targets, temperature=1.0).logprob
        policy.sharding.release(policy.module)
        return tuple(logprobs.tolist())

    def _sync(self, snapshot: Any, earlier: int | None) -> None:
        self._engine.sync(snapshot)
        shutil.rmtree(f"{self._scratch}/version-{earlier}", ignore_errors=True)

    def _generate(self, synced: Future[None] | None, requests: Sequence[Request], decoding: Decoding) -> Groups:
        if synced:
            synced.result()  # raises what the sync raised
        return self._engine.generate(requests, decoding)
