"""Checks and encodes the rows of a run that has images."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from rollgrad.data.image_encoder import ImageEncoder
from rollgrad.data.messages import RowError
from rollgrad.data.rows import Rows
from rollgrad.errors import UserError
from rollgrad.records import PromptImages


class ImageRows:
    """`key` names the data, for errors. `digest` and `longest` hold once `lengths` has been through the rows."""

    def __init__(self, rows: Rows, encoder: ImageEncoder, key: str) -> None:
        self._rows, self._encoder, self._key = rows, encoder, key
        self.digest = ""  # of every prompt and its images
        self.longest = 0  # no prompt with images that fits the limit has more tokens

    def lengths(self, limit: int | None) -> Iterator[tuple[int, int]]:
        """Checks every row, and yields the index and length of each with images that may be over the limit."""
        counts: set[int] = set()  # of images in a row. The first row with each goes through the processor
        digest = hashlib.sha256()
        for index in range(len(self._rows)):
            prompt, columns, images = self._rows.with_images(index)
            digest.update(repr((prompt, images)).encode())
            with self._naming(index):
                if not images:
                    self._encoder.check_text(prompt, 0)
                    continue
                text = self._encoder.render(index, prompt, columns, images)
                length = self._encoder.most_tokens(text, images)
                if len(images) not in counts or length > (limit or length):
                    counts.add(len(images))
                    yield index, (length := len(self._encoder.encode(text, images)[0]))
            if length <= (limit or length):
                self.longest = max(self.longest, length)
        self.digest = digest.hexdigest()

    def encode(self, index: int) -> tuple[tuple[int, ...], PromptImages]:
        prompt, columns, images = self._rows.with_images(index)
        with self._naming(index):
            return self._encoder.encode(self._encoder.render(index, prompt, columns, images), images)

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise UserError(f"{self._key} {self._rows.where(index)}: {error}") from None
