"""A reward model: a sequence classifier that scores each prompt with its completion."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from rollgrad.config.data import RewardConfig
from rollgrad.data.messages import image_count
from rollgrad.errors import UserError, first_line
from rollgrad.records import Message
from rollgrad.rewards.arguments import RewardInput

BATCH_TOKENS = 8192  # with padding; a guess that keeps activations small beside the policy's


class Classifier:
    def __init__(self, spec: RewardConfig, key: str, trust_remote_code: bool) -> None:
        from rollgrad.models.loading import load_classifier  # here, as it imports transformers

        source = spec.model if isinstance(spec.model, str) else getattr(spec.model, "name_or_path", "")
        self.name = spec.name or Path(source).name or "model"
        self._where = f"{key} ({self.name})"
        model: Any = spec.model
        if isinstance(model, str):
            model = load_classifier(source, self._where, trust_remote_code)
        if not hasattr(model, "can_generate") or model.can_generate():
            raise UserError(f"{self._where} is not a sequence classifier. Load it with one of transformers' classes.")
        self._model = model
        self._label = self._find_label(spec.label)
        self._tokenizer = self._load_tokenizer(source if spec.tokenizer is None else spec.tokenizer, trust_remote_code)
        self._tokenizer.truncation_side = "left"
        config = self._model.config.get_text_config()
        self._pad = getattr(config, "pad_token_id", None)
        limits = [self._tokenizer.model_max_length, 2**31]
        if (positions := getattr(config, "max_position_embeddings", None) or 0) > 0:
            # RoBERTa and its variants number positions from just past the padding id.
            table = getattr(getattr(self._model.base_model, "embeddings", None), "position_embeddings", None)
            padding = getattr(table, "padding_idx", None)
            limits.append(positions if padding is None else positions - padding - 1)
        self._context = min(limits)

    def _load_tokenizer(self, source: Any, trust_remote_code: bool) -> Any:
        from rollgrad.models.loading import load_tokenizer

        if not isinstance(source, str):
            return copy.deepcopy(source)  # it may be the policy's too, and its truncation is about to change
        fix = "Give the reward a `tokenizer`."
        if not source:
            raise UserError(f"{self._where} does not say where its tokenizer is. {fix}")
        try:
            tokenizer: Any = load_tokenizer(source, f"{self._where}, its tokenizer", trust_remote_code, required=True)
        except UserError as error:
            raise UserError(f"{error} {fix}" if source == self._model.name_or_path else str(error)) from None
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder that has none
            raise UserError(f"{self._where}: {source} has no tokenizer. {fix}")
        return tokenizer

    def _find_label(self, label: str | int | None) -> int | None:
        labels = {int(index): str(name) for index, name in self._model.config.id2label.items()}
        if label is None and len(labels) == 1:
            return None
        found = [index for index, name in labels.items() if name == str(label)]
        found = found or [index for index, name in labels.items() if str(label).lower() in (name.lower(), str(index))]
        if label is None or not found:
            problem = "has several labels" if label is None else f"has no label {label}"
            raise UserError(f"{self._where} {problem}. Set `label` to one of: {', '.join(labels.values())}.")
        return found[0]

    @torch.no_grad()
    def score(self, samples: Sequence[RewardInput]) -> list[float | None]:
        modes = {module: module.training for module in self._model.modules()}  # the model may be the user's own
        self._model.eval()
        try:
            return self._score(samples)
        finally:
            for module, training in modes.items():
                module.training = training

    def _score(self, samples: Sequence[RewardInput]) -> list[float | None]:
        encoded = [self._encode(sample) for sample in samples]
        values: list[float | None] = [None] * len(samples)
        for indices in self._batches([len(ids) for ids in encoded]):
            sequences = [torch.tensor(encoded[index]) for index in indices]
            ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=self._pad or 0)
            mask = torch.arange(ids.shape[1]) < torch.tensor([len(x) for x in sequences])[:, None]
            device = self._model.device
            logits = self._model(input_ids=ids.to(device), attention_mask=mask.long().to(device)).logits.float()
            if logits.ndim != 2:
                raise UserError(f"{self._where} scores each token. Name a sequence classifier.")
            if not logits.isfinite().all():
                raise UserError(f"{self._where} gave a score that is not finite. Load it in float32 or bfloat16.")
            if self._label is not None:
                independent = logits.shape[1] == 1 or self._model.config.problem_type == "multi_label_classification"
                logits = logits.sigmoid() if independent else logits.softmax(1)
            for index, value in zip(indices, logits[:, self._label or 0].tolist(), strict=True):
                values[index] = value
        return values

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Indices, batched by length. A decoder finds its last token by the pad id, so with none a batch is 1."""
        indices = sorted((index for index, length in enumerate(lengths) if length), key=lambda index: -lengths[index])
        while indices:
            size = 1 if self._pad is None or self._pad < 0 else max(1, BATCH_TOKENS // lengths[indices[0]])
            yield indices[:size]
            indices = indices[size:]

    def _encode(self, sample: RewardInput) -> list[int]:
        prompt, templated = sample.prompt.content, False
        if isinstance(prompt, str):
            text = prompt + sample.text
        else:
            prompt = [m | {"content": _text(m)} if image_count(m) else m for m in prompt]  # it reads only text
            prefilled = prompt[-1]["role"] == "assistant"
            # A tool call is in its message's text already.
            first, *rest = ({k: x for k, x in message.items() if k != "tool_calls"} for message in sample.messages)
            reply = first | {"content": (_text(prompt[-1]) if prefilled else "") + first["content"]}
            messages = [*(prompt[:-1] if prefilled else prompt), reply, *rest]
            templated = bool(self._tokenizer.chat_template)
            text = self._render(messages, sample) if templated else "\n\n".join(map(_text, messages))
        return self._tokenizer.encode(text, add_special_tokens=not templated, truncation=True, max_length=self._context)

    def _render(self, messages: list[Message], sample: RewardInput) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(
                f"{self._where}: its chat template refuses row {sample.prompt.row}: {first_line(error)}"
            ) from None


def _text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part if isinstance(part, str) else part.get("text", "") for part in content)
