"""Routing replay: the routers take the experts that the sampler chose, and weight them by their own scores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rollgrad.errors import UserError
from rollgrad.fast_paths import is_enabled
from rollgrad.models.language_model import LanguageModel, Prediction
from rollgrad.models.patches.forwards import Patch, patch_forwards
from rollgrad.models.probe import agree, probe_trajectories
from rollgrad.models.routing.routers import Routers, TopK, is_named_router, watching
from rollgrad.models.routing.rows import TokenRows
from rollgrad.models.text_model import text_modules
from rollgrad.records import PackedBatch, Trajectory, pack
from rollgrad.records.packing import packed_length
from rollgrad.records.tensors import to_device

UNRECORDED = -1  # in the place of a token's experts: the router chooses for itself


@dataclass(frozen=True)
class _Router:
    module: nn.Module
    experts: int
    choice: int  # how many calls of `topk` come before the one that chooses


@dataclass(frozen=True)
class RoutingReplay:
    routers: Sequence[_Router]  # in the order in which they run
    top_k: int

    @classmethod
    @torch.no_grad()
    def of(cls, model: LanguageModel) -> Self:
        """Runs the model, on all ranks, and refuses it unless a record really steers each of its routers."""
        if not (routers := Routers(model)):
            if any(is_named_router(module) or "experts" in module._modules for module in text_modules(model.hf_model)):
                raise _refusal("does not choose its experts by top-k, so its routers cannot be steered")
            raise _refusal("is not a mixture of experts")
        if model.layout != "packed" and is_enabled("packing"):  # the gradient check turns it off to look for a fault
            raise _refusal("is not on the packed path, and the sampler of the plain path records no experts")
        batch, seen = pack(probe_trajectories(model)[:1]), list[tuple[nn.Module, TopK]]()
        watch = partial(watching, dict.fromkeys(routers.modules, TopK), lambda *call: seen.append(call))
        expected = model.predict(batch, [watch]).hidden
        shape = TokenRows.of(model, batch).local_count, routers.top_k
        is_once_each = sorted(id(module) for module, _ in seen) == sorted(map(id, routers.modules))
        if not is_once_each or not all(mode.calls and mode.calls[-1][1].shape == shape for _, mode in seen):
            raise _refusal("has routers that do not each choose the same number of experts once for every token")
        found = [_Router(module, mode.calls[-1][0].shape[1], len(mode.calls) - 1) for module, mode in seen]
        replay = cls(found, routers.top_k)
        if not replay._steers(model, batch, torch.stack([mode.calls[-1][1] for _, mode in seen], 1), expected):
            raise _refusal("has routers that cannot be steered: their output does not follow a record")
        model.sharding.reshard(model.module)
        return replay

    def check(self, trajectory: Trajectory, step: int) -> None:
        """Raises if the sample's record cannot be this model's."""
        if trajectory.routed_experts is None:
            return
        ids, shape = trajectory.routed_experts.ids, (len(self.routers), self.top_k)
        needed = len(trajectory.prompt_ids) + packed_length(trajectory)
        if ids.shape[1:] != shape:
            problem = f"have the shape {list(ids.shape)}, and model.name has {shape[0]} routers that choose {shape[1]}"
        elif not needed <= len(ids) <= trajectory.length:
            problem = f"are for {len(ids)} tokens, and its prompt and completion have {trajectory.length}"
        else:
            ordered, counts = np.sort(ids), np.array([router.experts for router in self.routers])
            recorded = (ordered[..., 0] != UNRECORDED) | (ordered[..., -1] != UNRECORDED)
            if (outside := recorded & ((ordered[..., 0] < 0) | (ordered[..., -1] >= counts))).any():
                token, router = np.argwhere(outside)[0]
                problem = f"include {ids[token, router].tolist()}, and that router has {counts[router]} experts"
            elif (repeated := recorded & (np.diff(ordered) == 0).any(2)).any():
                problem = f"name one expert twice for a token, in {ids[repeated][0].tolist()}"
            else:
                return
        raise UserError(
            f"The routed experts of a sample in group {trajectory.group} of step {step} {problem}. Use the model that "
            "sampled it, or set objective.routing_replay=false."
        )

    def predict(
        self, model: LanguageModel, batch: PackedBatch, rows: TokenRows, patches: Sequence[Patch]
    ) -> tuple[Prediction, Tensor]:
        """With, for each target, the share of routers that would have chosen otherwise: NaN without a record."""
        recorded = rows.local(self.recorded(batch.trajectories, rows.of_trajectories, rows.count), UNRECORDED)
        own: dict[int, Tensor] = {}
        prediction = model.predict(batch, [partial(self.steering, recorded, own), *patches])
        differs = [(recorded[:, i].sort().values != own[i].sort().values).any(1) for i in range(len(self.routers))]
        known = recorded[..., 0] != UNRECORDED
        share = rows.ranks.all_gather((torch.stack(differs, 1) & known).sum(1) / known.sum(1)).flatten()
        pairs = zip(batch.trajectories, rows.of_trajectories, strict=True)
        predictors = np.concatenate([each[len(t.prompt_ids) - 1 + t.actions_array] for t, each in pairs])
        return prediction, share[to_device(predictors, rows.device)]

    def recorded(self, trajectories: Sequence[Trajectory], rows: Sequence[np.ndarray], count: int) -> np.ndarray:
        """[count, routers, top_k]: each trajectory's record at its rows."""
        ids = np.full((count, len(self.routers), self.top_k), UNRECORDED, np.int16)
        for trajectory, own in zip(trajectories, rows, strict=True):
            if (record := trajectory.routed_experts) is not None:
                ids[own[: len(record.ids)]] = record.ids[: len(own)]
        return ids

    def steering(self, recorded: Tensor, own: dict[int, Tensor]) -> AbstractContextManager[None]:
        """Inside it the routers take the [rows, routers, top_k] experts. `own` gets the choices that they override."""

        def steer(index: int, call: int, scores: Tensor, chosen: Tensor) -> Tensor:
            if call != self.routers[index].choice:
                return chosen
            own[index], given = chosen, recorded[:, index].long()
            return torch.where(given == UNRECORDED, chosen, given)

        return watching({each.module: partial(TopK, partial(steer, i)) for i, each in enumerate(self.routers)})

    def _steers(self, model: LanguageModel, batch: PackedBatch, own: Tensor, expected: Tensor) -> bool:
        """Whether the model's own choice gives its own output, and another choice changes that of every router."""
        same = model.predict(batch, [partial(self.steering, own, {})]).hidden
        other = (own + 1) % to_device([[router.experts] for router in self.routers], own.device)
        modules, followed = [router.module for router in self.routers if router.experts > self.top_k], list[bool]()

        def compare(plain: Callable[..., Any], steered: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            before, after = plain(*args, **kwargs), steered(*args, **kwargs)
            pairs = zip(tree_leaves(before), tree_leaves(after), strict=True)
            followed.append(any(isinstance(x, Tensor) and not torch.equal(x, y) for x, y in pairs))
            return after

        @contextmanager
        def comparing() -> Iterator[None]:
            plain = {module: module.forward for module in modules}
            with self.steering(other, {}), patch_forwards({m: partial(compare, plain[m], m.forward) for m in modules}):
                yield

        changed = model.predict(batch, [comparing]).hidden
        steers = agree(same, expected, model) and all(followed) and not (modules and torch.equal(changed, same))
        return all(model.sharding.mesh.world.all_gather_object(steers))


def _refusal(reason: str) -> UserError:
    return UserError(f"objective.routing_replay cannot work, as model.name {reason}. Set it to false.")
