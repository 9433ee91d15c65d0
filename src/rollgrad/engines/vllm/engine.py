"""The vLLM engine: all ranks take snapshots of the policy, and rank 0 has the servers sample from them."""

import shutil
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.protocol import Engine, Request, SamplingParams
from rollgrad.engines.vllm.completions import check_sampler
from rollgrad.engines.vllm.launch import ServerSpec
from rollgrad.engines.vllm.pool import ServerPool
from rollgrad.engines.vllm.weight_sync import Snapshot
from rollgrad.errors import UserError
from rollgrad.head.sampling import Sampler
from rollgrad.models import LanguageModel, model_stats
from rollgrad.models.lora import has_adapters
from rollgrad.models.saving import full_weights, save_model
from rollgrad.records import Trajectory, pack


class VllmEngine(Engine):
    remote = True

    def __init__(
        self, policy: LanguageModel, settings: VllmConfig, samplers: Sequence[Sampler], max_length: int, trust: bool
    ) -> None:
        """`samplers` are all that the run will use, and `trust` is `model.trust_remote_code`."""
        self.policy, self.settings, self.mesh = policy, settings, policy.sharding.mesh
        self._scratch = Path()  # for snapshots, which only rank 0 writes
        self._unsent: deque[Snapshot] = deque()
        self._sent_folder: Path | None = None
        self._sync_error: Exception | None = None
        for sampler in samplers:
            check_sampler(sampler)
        module = policy.module
        spec = ServerSpec(
            model=policy.hf_model.name_or_path,
            dtype=str(policy.dtype).removeprefix("torch."),
            lora_rank=module.peft_config[module.active_adapter].r if has_adapters(module) else None,
            max_length=max_length,
            vocabulary=policy.profile.vocab_size,
            max_support=max((sampler.top_k for sampler in samplers if sampler.top_k), default=None),
            trust_remote_code=trust,
            log=None,
        )
        with ExitStack() as stack:
            self._probe_ids = self.mesh.on_rank_zero(lambda: self._connect(spec, stack))
            self._resources = stack.pop_all()

    def update_weights(self, version: int) -> None:
        """Takes the snapshot now. It is sent with the first requests for it, so that earlier ones finish first."""
        folder, tensors = None, {}
        if self.settings.transfer == "files":
            folder = self._scratch / f"version-{version}"
            save_model(self.policy, None, folder)
        else:
            for name, weight in full_weights(self.policy):
                if self.mesh.is_rank_zero:
                    tensors[name] = weight.to("cpu", self.policy.dtype, copy=True)
        probe = self._probe_ids, self._probe_logprobs()
        if self.mesh.is_rank_zero:
            shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
            self._unsent.append(Snapshot(version, folder, tensors.items() or None, shapes or None, *probe))

    def generate(self, requests: Sequence[Request], params: SamplingParams, version: int) -> list[Trajectory]:
        while self._unsent and self._unsent[0].version <= version:
            try:
                self._pool.sync(self._unsent[0])
                self._sync_error = None
            except Exception as error:  # not tried again for the next requests: a repeated NCCL transfer would hang
                self._sync_error = error
            if self._sent_folder:
                shutil.rmtree(self._sent_folder, ignore_errors=True)
            self._sent_folder = self._unsent.popleft().folder
        if self._sync_error:
            raise self._sync_error
        return self._pool.generate(requests, params)

    def close(self) -> None:
        self._resources.close()

    def _connect(self, spec: ServerSpec, resources: ExitStack) -> tuple[int, ...]:
        """Starts or finds the servers, and returns the ids by which their weights are checked."""
        if not spec.model and not self.settings.urls:
            raise UserError(
                "rollout.vllm cannot start a server for a model that is in no folder. Save it, and name that."
            )
        if shared := self.settings.folder:
            Path(shared).mkdir(parents=True, exist_ok=True)
        self._scratch = Path(tempfile.mkdtemp(prefix="rollgrad-", dir=shared))
        resources.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        if shared:  # the servers may run as another user
            self._scratch.chmod(0o755)
        self._pool = resources.enter_context(closing(ServerPool(self.settings, spec)))
        return self._pool.probe_ids

    @torch.no_grad()
    def _probe_logprobs(self) -> tuple[float, ...]:
        ids, policy = self._probe_ids, self.policy
        batch = pack([Trajectory(0, ids[:1], ids[1:])])
        logprobs = model_stats(policy, policy.predict(batch), batch.targets, temperature=1.0).logprob
        policy.sharding.reshard(policy.module)
        return tuple(logprobs.tolist())
