"""The vLLM engine: all ranks take snapshots of the policy, and rank 0 has the servers sample from them."""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import torch

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.protocol import Engine, Request, SamplingParams
from rollgrad.engines.vllm.gpus import colocated
from rollgrad.engines.vllm.images import ImagePrompts
from rollgrad.engines.vllm.launch import ServerSpec
from rollgrad.engines.vllm.pool import ServerPool
from rollgrad.engines.vllm.request_queue import RequestQueue
from rollgrad.engines.vllm.routing import router_layers
from rollgrad.engines.vllm.weight_sync import Snapshot, in_dtype
from rollgrad.errors import UserError, first_line
from rollgrad.head.sampling import Sampler
from rollgrad.models import LanguageModel, model_stats
from rollgrad.models.adapters import active_adapters, adapter_configs, has_adapters, rewrites_base
from rollgrad.models.saving import checkpoint_weights, save_adapter_for_server, save_weights_for_server
from rollgrad.models.text_model import tower_weights
from rollgrad.records import Trajectory, pack
from rollgrad.records.images import PROCESSOR_KWARGS

log = logging.getLogger(__name__)

_NOT_SERVED = ("use_dora", "modules_to_save", "trainable_token_indices", "lora_bias", "rank_pattern", "alpha_pattern")


class VllmEngine(Engine):
    remote = True

    def __init__(
        self,
        policy: LanguageModel,
        settings: VllmConfig,
        samplers: Sequence[Sampler],
        max_length: int,
        *,
        max_staleness: int,
        trust_remote_code: bool,
        log_folder: Path | None,
        records_routing: bool = False,
    ) -> None:
        """`samplers` are all that the run will use. Without a `log_folder`, a started server's log is not kept."""
        self.policy, self.settings, self.mesh = policy, settings, policy.sharding.mesh
        self._scratch = Path()  # for snapshots, which only rank 0 writes
        self._snapshots = count()
        self._version: int | None = None  # of the latest snapshot
        self._sleeps = settings.sleeps(policy.device.type, max_staleness)
        lora_rank = _servable_rank(policy, settings) if has_adapters(policy.module) else None
        sleep_level = 2 if lora_rank is None else 1  # an adapter's sync does not bring the base weights back
        spec = ServerSpec(
            model=policy.hf_model.name_or_path,
            dtype=str(policy.dtype).removeprefix("torch."),
            lora_rank=lora_rank,
            max_length=max_length,
            vocabulary=policy.profile.vocab_size,
            max_support=max((sampler.top_k for sampler in samplers if sampler.top_k), default=None),
            trust_remote_code=trust_remote_code,
            log=log_folder and log_folder / "vllm.log",
            sleep_level=sleep_level if self._sleeps else None,
            has_towers=policy.hf_model.config.get_text_config() is not policy.hf_model.config,
            images=None if policy.processor is None else ImagePrompts(policy.processor.tokenizer),
            processor_kwargs=getattr(policy.processor, PROCESSOR_KWARGS, {}),
            routers=router_layers(policy) if records_routing else None,
        )
        if settings.is_colocated(policy.device.type):
            spec = colocated(spec, policy.device, self.mesh.world)
        with ExitStack() as stack:
            self._probe_ids, self._dtype, self.max_length = self.mesh.on_rank_zero(lambda: self._connect(spec, stack))
            self._resources = stack.pop_all()

    def update_weights(self, version: int) -> None:
        """Takes the snapshot now. It is sent with the first requests for it, so that earlier ones finish first."""
        if version == self._version:
            return
        folder = self._scratch / f"snapshot-{next(self._snapshots)}" if self.settings.transfer == "files" else None
        weights, tensors = in_dtype(checkpoint_weights(self.policy), self._dtype), {}
        if folder and has_adapters(self.policy.module):
            save_adapter_for_server(self.policy, folder)
        elif folder and self.mesh.is_rank_zero:
            save_weights_for_server(weights, self.policy.hf_model.config, folder)
        else:  # the other ranks take part in gathering the weights, and get none
            tensors = dict(weights)
        probe = self._probe_ids, self._probe_logprobs()
        if self._sleeps and self.policy.device.type == "cuda":  # on every rank, before rank 0 wakes the servers
            torch.cuda.empty_cache()
            self.mesh.barrier()
        if self.mesh.is_rank_zero:
            shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
            self._queue.add_snapshot(Snapshot(version, folder, tensors.items() or None, shapes or None, *probe))
        self._version = version

    def add_request(self, request: Request, params: SamplingParams, version: int) -> int:
        return self._queue.add_request(request, params, version)

    def step(self, *, drain: bool = False) -> dict[int, list[Trajectory]]:
        return self._queue.step(drain=drain)

    def abort(self) -> None:
        self._queue.abort()

    def sleep(self) -> None:
        if self._sleeps:
            self._version = None  # waking takes a sync
            self.mesh.on_rank_zero(self._put_to_sleep)

    def close(self) -> None:
        self._resources.close()

    def _connect(self, spec: ServerSpec, resources: ExitStack) -> tuple[tuple[int, ...], torch.dtype, int]:
        """Starts or finds the servers. Returns the ids that check their weights, their dtype and their length."""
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
        self._queue = RequestQueue(self._pool)
        return self._pool.probe_ids, self._pool.dtype, self._pool.max_length

    def _put_to_sleep(self) -> None:
        try:
            self._pool.sleep()
        except UserError as error:  # the rollout is sound, and a dead server holds no memory. The next sync reports it
            log.warning("%s", first_line(error))

    @torch.no_grad()
    def _probe_logprobs(self) -> tuple[float, ...]:
        ids, policy = self._probe_ids, self.policy
        batch = pack([Trajectory(0, ids[:1], ids[1:])])
        logprobs = model_stats(policy, policy.predict(batch), batch.targets, temperature=1.0).logprob
        policy.sharding.reshard(policy.module)
        return tuple(logprobs.tolist())


def _servable_rank(policy: LanguageModel, settings: VllmConfig) -> int:
    """The adapter's rank, if it is plain LoRA. vLLM refuses some of the rest, and ignores the others."""
    config = adapter_configs(policy.module)[active_adapters(policy.module)[0]]
    found = [f"uses {option}" for option in _NOT_SERVED if getattr(config, option, None)]
    if config.peft_type != "LORA":
        found.append("is not LoRA")
    elif any(weight.requires_grad and "lora_" not in name for name, weight in policy.module.named_parameters()):
        found.append("trains other weights too")
    elif policy.processor is not None and _adapts_a_tower(policy):
        found.append("is on the vision tower too")
    # The user's own servers may have been given that base. If not, the check of their weights says so.
    if (policy.origin.changed or rewrites_base(config)) and not settings.urls:
        found.append("sits on other weights than its base's files hold")
    if found:
        raise UserError(
            f"vLLM serves only plain LoRA, and this adapter {found[0]}. Remove rollout.engine and any rollout.vllm "
            "keys, to sample with the builtin engine."
        )
    return config.r


def _adapts_a_tower(policy: LanguageModel) -> bool:
    """vLLM would skip those weights, and the check of a sync would not see it, as its probe has no image."""
    towers = set(tower_weights(policy.module))
    return any("lora_" in name and weight in towers for name, weight in policy.module.named_parameters())
