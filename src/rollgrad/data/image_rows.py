"""Checks and encodes the rows of a run that has images."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollgrad.data.image_encoder import ImageEncoder
from rollgrad.data.messages import RowError
from rollgrad.data.prompt_encoder import Columns, PromptEncoder, most_tokens
from rollgrad.data.rows import Rows
from rollgrad.errors import UserError
from rollgrad.records import Image, Message, PromptImages


class ImageRows:
    """`key` names the data, for errors."""

    def __init__(self, rows: Rows, encoder: PromptEncoder, processor: Any, key: str) -> None:
        self._rows, self._encoder, self._key = rows, encoder, key
        self._images = ImageEncoder(processor, rows.image_sizes)
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        """Of every prompt and its images, once `lengths` has been through them."""
        return self._hash.hexdigest()

    def lengths(self, limit: int | None) -> Iterator[tuple[int, int]]:
        """Checks every row, and yields the index and length of each with images that may be over the limit."""
        counts: set[int] = set()  # of images in a row. The first row with each goes through the processor
        for index in range(len(self._rows)):
            prompt, columns, images = self._rows.with_images(index)
            self._hash.update(repr((prompt, images)).encode())
            with self._naming(index):
                self._images.check_text(prompt, len(images))
                if not images:
                    continue
                text = self._render(index, prompt, columns, images)
                bound = most_tokens(text) + self._images.most_tokens(images)
                if len(images) not in counts or bound > (limit or 2**31):
                    counts.add(len(images))
                    yield index, len(self._images.ids(text, images))

    def encode(
        self, index: int, prompt: str | list[Message], columns: Columns, images: tuple[Image, ...]
    ) -> tuple[tuple[int, ...], PromptImages]:
        with self._naming(index):
            text = self._render(index, prompt, columns, images)
            ids = self._images.ids(text, images)
        return ids, PromptImages(images, text, len(ids))

    def _render(self, index: int, prompt: str | list[Message], columns: Columns, images: tuple[Image, ...]) -> str:
        text = self._encoder.with_bos(self._encoder.render(index, prompt, columns))
        self._images.check_rendered(text, len(images))
        return text

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise UserError(f"{self._key} {self._rows.where(index)}: {error}") from None
