"""Prompts with images, through /inference/v1/generate: the one route of vLLM's that takes both ids and images."""

import base64
import copy
from functools import lru_cache
from typing import Any

from rollgrad.image_files import is_upright_rgb, opened, png_bytes
from rollgrad.records import Image, PromptImages

_NOT_SAMPLING = ("return_token_ids", "return_tokens_as_token_ids")


class ImagePrompts:
    """The server expands the placeholders itself, so it is sent the ids from before the processor."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)  # a fast one cannot be shared with the trainer's thread

    def body(self, prompt: list[int], images: PromptImages, parameters: dict[str, Any]) -> dict[str, Any]:
        """`parameters` are those of /v1/completions."""
        return {
            "token_ids": self._tokenizer.encode(images.text, add_special_tokens=False) + prompt[images.length :],
            "content_parts": [{"type": "image_url", "url": _data_url(image)} for image in images.images],
            "sampling_params": {name: value for name, value in parameters.items() if name not in _NOT_SAMPLING},
            "return_token_ids": True,
        }


def as_completion(choice: Any) -> Any:
    """A choice in the form that /v1/completions has."""
    match choice:
        case {"logprobs": {"content": list(tokens)}}:
            tops = [{f"token_id:{x['token_id']}": x["logprob"] for x in token["top_logprobs"]} for token in tokens]
            return choice | {"logprobs": {"token_logprobs": [x["logprob"] for x in tokens], "top_logprobs": tops}}
    return None


@lru_cache(32)  # each turn of an episode sends them again
def _data_url(image: Image) -> str:
    """The file itself where no reader could make other pixels of it, and else the pixels that the trainer sees."""
    with opened(content := image.content()) as stored:
        kind = stored.format.lower() if stored.format in ("PNG", "JPEG") and is_upright_rgb(stored) else None
    encoded = base64.b64encode(content if kind else png_bytes(image.open())).decode()
    return f"data:image/{kind or 'png'};base64,{encoded}"
