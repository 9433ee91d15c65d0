"""The text on which an export compares log-probs, and the log-probs themselves."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from rollgrad.data.prompt_encoder import continuation_ids
from rollgrad.models import LanguageModel, model_stats
from rollgrad.models.probe import probe_trajectories
from rollgrad.records import Trajectory, pack
from rollgrad.storage.kept_steps import KeptStep
from rollgrad.storage.logs import SAMPLES, open_or_empty, parse_row

# Three models run them in float32 on the CPU.
_SAMPLES, _PROMPT_TOKENS, _COMPLETION_TOKENS, _TOKENS = 32, 192, 64, 2048


def probe_samples(kept: KeptStep, model: LanguageModel, tokenizer: Any) -> tuple[list[Trajectory], bool]:
    """The samples that the run logged up to this step, latest first, or else random tokens; and whether it had any."""
    with open_or_empty(kept.folder.path / SAMPLES) as file:
        rows = deque((row for row in map(parse_row, file) if row and row["step"] <= kept.step), _SAMPLES)
    samples, room = list[Trajectory](), (model.context_length or _TOKENS) // 2
    for row in reversed(rows) if tokenizer is not None else ():
        texts = [str(row.get(key) or "").encode(errors="replace").decode() for key in ("prompt", "completion")]
        # Without its images, a prompt's placeholders would be a fault.
        prompt = tokenizer.encode("\n" if row.get("images") else texts[0], add_special_tokens=False, verbose=False)
        if tokenizer.bos_token_id in tokenizer.encode("a")[:1] and prompt[:1] != [tokenizer.bos_token_id]:
            prompt.insert(0, tokenizer.bos_token_id)
        completion = continuation_ids(tokenizer, texts[1])[: min(_COMPLETION_TOKENS, room)]
        if prompt and completion and sum(sample.length for sample in samples) < _TOKENS:
            samples.append(Trajectory(0, tuple(prompt[-min(_PROMPT_TOKENS, room) :]), tuple(completion)))
    return samples or probe_trajectories(model), bool(samples)


@torch.no_grad()
def logprobs(model: LanguageModel, samples: list[Trajectory]) -> Tensor:
    """[tokens], of the completions."""
    batches = [pack([sample]) for sample in samples]
    return torch.cat([model_stats(model, model.predict(batch), batch.targets, 1.0).logprob for batch in batches])
