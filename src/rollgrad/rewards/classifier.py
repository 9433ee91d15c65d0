"""A sequence classifier as a reward."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from rollgrad.config.data import RewardConfig
from rollgrad.errors import UserError, first_line
from rollgrad.models.loading import quiet
from rollgrad.records import Message
from rollgrad.rewards.samples import Sample

BATCH_TOKENS = 8192  # with padding; a guess that keeps activations small beside the policy's


class Classifier:
    def __init__(self, spec: RewardConfig, key: str, trust_remote_code: bool) -> None:
        source = spec.model if isinstance(spec.model, str) else getattr(spec.model, "name_or_path", "")
        self.name = spec.name or Path(source).name or "model"
        self._where = f"{key} ({self.name})"
        model: Any = self._load(source, trust_remote_code) if isinstance(spec.model, str) else spec.model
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
            # RoBERTa and its kin number positions from just past the padding id.
            table = getattr(getattr(self._model.base_model, "embeddings", None), "position_embeddings", None)
            padding = getattr(table, "padding_idx", None)
            limits.append(positions if padding is None else positions - padding - 1)
        self._context = min(limits)

    @quiet()
    def _load(self, source: str, trust_remote_code: bool) -> Any:
        from transformers import AutoModelForSequenceClassification

        if (source.startswith(".") or Path(source).is_absolute()) and not Path(source).is_dir():
            raise UserError(f"{self._where}: there is no folder {source}.")
        cuda = torch.cuda.is_available()
        try:
            model, report = AutoModelForSequenceClassification.from_pretrained(
                source,
                use_safetensors=True,
                trust_remote_code=trust_remote_code,
                dtype="auto" if cuda else torch.float32,
                output_loading_info=True,
            )
        except Exception as error:  # the hub, the network and each format raise their own kinds
            raise UserError(
                f"{self._where}: cannot load {source}: {first_line(error)} "
                "Name the hub id or folder of a sequence classifier with safetensors weights."
            ) from None
        if report["missing_keys"]:
            raise UserError(
                f"{self._where}: {source} has no weights for {min(report['missing_keys'])}, so its scores would be "
                "random. Name a trained sequence classifier."
            )
        return model.to("cuda" if cuda else "cpu")

    def _load_tokenizer(self, source: Any, trust_remote_code: bool) -> Any:
        from transformers import AutoTokenizer

        if not isinstance(source, str):
            return copy.deepcopy(source)  # it may be the policy's too, and its truncation is about to change
        cure = "Give the reward a `tokenizer`."
        if not source:
            raise UserError(f"{self._where} does not say where its tokenizer is. {cure}")
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        except Exception as error:
            raise UserError(
                f"{self._where}: cannot load a tokenizer from {source}: {first_line(error)} {cure}"
            ) from None
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder that has none
            raise UserError(f"{self._where}: {source} has no tokenizer. {cure}")
        return tokenizer

    def _find_label(self, label: str | int | None) -> int | None:
        labels = {int(place): str(name) for place, name in self._model.config.id2label.items()}
        if label is None and len(labels) == 1:
            return None
        found = [place for place, name in labels.items() if name == str(label)]
        found = found or [place for place, name in labels.items() if str(label).lower() in (name.lower(), str(place))]
        if label is None or not found:
            problem = "has several labels" if label is None else f"has no label {label}"
            raise UserError(f"{self._where} {problem}. Set `label` to one of: {', '.join(labels.values())}.")
        return found[0]

    @torch.no_grad()
    def score(self, samples: Sequence[Sample]) -> list[float | None]:
        self._model.eval()
        encoded = [self._encode(sample) for sample in samples]
        values: list[float | None] = [None] * len(samples)
        for places in self._batches([len(ids) for ids in encoded]):
            rows = [torch.tensor(encoded[place]) for place in places]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self._pad or 0)
            mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
            device = self._model.device
            logits = self._model(input_ids=ids.to(device), attention_mask=mask.long().to(device)).logits.float()
            if logits.ndim != 2:
                raise UserError(f"{self._where} scores each token. Name a sequence classifier.")
            if not logits.isfinite().all():
                raise UserError(f"{self._where} gave a score that is not finite. Load it in float32 or bfloat16.")
            if self._label is not None:
                independent = logits.shape[1] == 1 or self._model.config.problem_type == "multi_label_classification"
                logits = logits.sigmoid() if independent else logits.softmax(1)
            for place, value in zip(places, logits[:, self._label or 0].tolist(), strict=True):
                values[place] = value
        return values

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Places of similar length. A decoder finds its last token by the padding id: with none, it takes one text."""
        places = sorted((place for place, length in enumerate(lengths) if length), key=lambda place: -lengths[place])
        while places:
            size = 1 if self._pad is None or self._pad < 0 else max(1, BATCH_TOKENS // lengths[places[0]])
            yield places[:size]
            places = places[size:]

    def _encode(self, sample: Sample) -> list[int]:
        prompt, templated = sample.prompt.content, False
        if isinstance(prompt, str):
            text = prompt + sample.text
        else:
            begun = prompt[-1]["role"] == "assistant"
            # A tool call is in its message's text already.
            first, *rest = ({k: x for k, x in message.items() if k != "tool_calls"} for message in sample.messages)
            reply = first | {"content": (_text(prompt[-1]) if begun else "") + first["content"]}
            messages = [*(prompt[:-1] if begun else prompt), reply, *rest]
            templated = bool(self._tokenizer.chat_template)
            text = self._render(messages, sample) if templated else "\n\n".join(map(_text, messages))
        return self._tokenizer.encode(text, add_special_tokens=not templated, truncation=True, max_length=self._context)

    def _render(self, messages: list[Message], sample: Sample) -> str:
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
