"""From a prompt and its images to token ids, through the chat template and the model's processor."""

import math
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from rollgrad.data.messages import RowError, message_text
from rollgrad.data.prompt_encoder import Columns, PromptEncoder, most_tokens
from rollgrad.errors import first_line
from rollgrad.records import Image, Message, PromptImages
from rollgrad.records.images import process

Size = tuple[int, int]  # width and height


class ImageEncoder:
    """An image's tokens depend only on its size, so blank images stand in, and no file is read.

    `sizes` are by digest. Its methods raise `RowError`.
    """

    def __init__(self, processor: Any, text_encoder: PromptEncoder, sizes: Mapping[str, Size]) -> None:
        self._processor, self._text_encoder, self._sizes = processor, text_encoder, sizes
        self._placeholder = str(getattr(processor, "image_token", None) or "")  # for one image, in a rendered prompt
        holders, kinds = (processor, processor.tokenizer), ("image_token", "video_token", "audio_token")
        self._reserved = sorted({str(token) for x in holders for kind in kinds if (token := getattr(x, kind, None))})
        self._ids = lru_cache(1024)(self._process)
        self._tokens = cache(lambda size: len(self._process(self._placeholder, (size,))))

    def render(self, index: int, prompt: str | list[Message], columns: Columns, images: tuple[Image, ...]) -> str:
        """The text for the processor, with one placeholder for each image."""
        self.check_text(prompt, len(images))
        text = self._text_encoder.with_bos(self._text_encoder.render(index, prompt, columns))
        if self._placeholder and (found := text.count(self._placeholder)) != len(images):
            raise RowError(
                f"the chat template writes {self._placeholder} {found} time(s) for {len(images)} image(s). "
                "Put the images in a user message, and use the model's own template."
            )
        return text

    def encode(self, text: str, images: tuple[Image, ...]) -> tuple[tuple[int, ...], PromptImages]:
        ids = self._ids(text, tuple(self._sizes[image.digest] for image in images))
        return ids, PromptImages(images, text, len(ids))

    def check_text(self, prompt: str | list[Message], images: int) -> None:
        """Refuses a text that the model would take for an image."""
        texts = [prompt] if isinstance(prompt, str) else list(map(message_text, prompt))
        if isinstance(prompt, str) and images and self._placeholder:
            texts = prompt.split(self._placeholder)
            if len(texts) != images + 1:
                raise RowError(
                    f"the row has {images} image(s), and its prompt is a string, which is used unchanged. Set "
                    f"data.chat=true, or write {self._placeholder} in it once for each image."
                )
        if found := next((token for token in self._reserved for text in texts if token in text), None):
            raise RowError(
                f"the prompt's text holds {found}, which this model keeps as the placeholder of an image or a clip. "
                'Remove it. To place an image, use a {"type": "image"} part.'
            )

    def most_tokens(self, text: str, images: tuple[Image, ...]) -> int:
        """A bound on the length of `encode`'s ids that takes a few calls of the processor for a whole data set.

        Each size is rounded up to a coarse grid. Twice those tokens leaves room for another layout of tiles.
        """
        try:
            return most_tokens(text) + sum(2 * self._tokens(_rounded_up(self._sizes[x.digest])) for x in images)
        except RowError:
            return len(self.encode(text, images)[0])

    def _process(self, text: str, sizes: tuple[Size, ...]) -> tuple[int, ...]:
        from PIL import Image

        try:
            inputs = process(self._processor, text, [Image.new("RGB", size) for size in sizes])
        except Exception as error:  # each model's processor has its own limits, and its own errors
            shown = ", ".join(f"{width} x {height}" for width, height in sizes)
            raise RowError(
                f"the model's processor refuses its image(s) of {shown} pixels ({first_line(error)}). "
                "Resize them, or remove the row."
            ) from None
        return tuple(inputs["input_ids"][0].tolist())


def _rounded_up(size: Size) -> Size:
    if min(size) < 16 or max(size) > 16 * min(size):  # the sizes that some processors refuse
        return size
    width, height = (math.ceil(2 ** (math.ceil(2 * math.log2(side)) / 2)) for side in size)
    return width, height
