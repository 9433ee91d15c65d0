"""Trajectories in a safetensors file, for the rollouts in flight at a checkpoint. No array is copied on the way."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from rollgrad.records import Episode, Image, PromptImages, RoutedExperts, Support, Trajectory

TRAJECTORIES_PER_FILE = 4096  # safetensors limits the size of the header, which lists every array

_IN_JSON = ("group", "reward", "finish", "policy_version", "prompt", "completion", "extra", "episode_id")
_OF_SUPPORT = ("offsets", "places", "words")


def save_trajectories(trajectories: Sequence[Trajectory], file: Path) -> None:
    prompts: dict[tuple[int, ...], int] = {}
    records, arrays = [], dict[str, np.ndarray]()
    for index, t in enumerate(trajectories):
        record = {name: getattr(t, name) for name in _IN_JSON} | {"episode": t.episode and vars(t.episode)}
        if t.images:
            record["images"] = vars(t.images) | {"images": [image.digest for image in t.images.images]}
            new = (image for image in t.images.images if f"images/{image.digest}" not in arrays)
            arrays |= {f"images/{image.digest}": np.frombuffer(image.content(), np.uint8) for image in new}
        records.append(record | {"prompt_ids": prompts.setdefault(t.prompt_ids, len(prompts))})
        own = {"completion_ids": t.ids_array, "sampler_logprobs": t.logprobs_array, "action_mask": t.mask_array}
        own["token_rewards"] = t.rewards_array
        if t.routed_experts is not None:
            own["routed_experts"] = t.routed_experts.ids
        if t.support is not None:
            own |= {name: getattr(t.support, name).cpu().numpy() for name in _OF_SUPPORT}
        arrays |= {f"{index}/{name}": np.ascontiguousarray(x) for name, x in own.items() if x is not None}
    arrays |= {f"prompts/{number}": np.array(ids, np.int32) for ids, number in prompts.items()}
    save_file(arrays | {"records": np.frombuffer(json.dumps(records, default=str).encode(), np.uint8)}, file)


def load_trajectories(file: Path) -> list[Trajectory]:
    arrays = load_file(file, backend="pread")  # a mapped file would be resident beside the arrays
    prompts = {name: tuple(ids.tolist()) for name, ids in arrays.items() if name.startswith("prompts/")}
    digests = [name.removeprefix("images/") for name in arrays if name.startswith("images/")]
    images = {digest: Image(digest, arrays.pop(f"images/{digest}").tobytes()) for digest in digests}
    trajectories = []
    for index, record in enumerate(json.loads(arrays["records"].tobytes())):
        support = [torch.from_numpy(arrays[key]) for name in _OF_SUPPORT if (key := f"{index}/{name}") in arrays]
        shown, routed = record.get("images"), arrays.get(f"{index}/routed_experts")
        trajectory = Trajectory(
            **{name: record.get(name) for name in _IN_JSON},
            prompt_ids=prompts[f"prompts/{record['prompt_ids']}"],
            completion_ids=arrays[f"{index}/completion_ids"],
            sampler_logprobs=arrays.get(f"{index}/sampler_logprobs"),
            action_mask=arrays.get(f"{index}/action_mask"),
            token_rewards=arrays.get(f"{index}/token_rewards"),
            support=Support(*support) if support else None,
            episode=record["episode"] and Episode(**record["episode"]),
            images=shown and PromptImages(**shown | {"images": tuple(images[digest] for digest in shown["images"])}),
            routed_experts=None if routed is None else RoutedExperts(routed),
        )
        trajectories.append(trajectory)
    return trajectories
