"""The images of a prompt."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from rollgrad.errors import UserError
from rollgrad.image_files import ImageError, opened, read_image_file, upright_rgb

PROCESSOR_KWARGS = "rollgrad_kwargs"  # the attribute of a run's processor that holds data.processor_kwargs


@dataclass(frozen=True)
class Image:
    """One picture, which is decoded only when it is used. Two with the same content are equal."""

    digest: str  # of its content
    source: str | bytes = field(compare=False, repr=False)  # the path of its file, or a file's content

    @classmethod
    def of(cls, content: bytes, path: Path | None = None) -> Self:
        """With a `path`, the content is not kept, but read from there again."""
        return cls(hashlib.sha256(content).hexdigest()[:32], content if path is None else str(path.absolute()))

    def content(self) -> bytes:
        """The bytes of its file."""
        if isinstance(self.source, bytes):
            return self.source
        try:
            content = read_image_file(Path(self.source))
            if self.of(content) == self:
                return content
        except ImageError:
            pass
        raise UserError(f"The image {self.source} has changed or gone since the run began. Put it back as it was.")

    def open(self) -> Any:
        """As an upright RGB image of Pillow's."""
        with opened(self.content()) as stored:
            return upright_rgb(stored)


@dataclass(frozen=True)
class PromptImages:
    """A prompt's images, with all that a processor needs to give the model's inputs for them."""

    images: tuple[Image, ...]
    text: str  # the rendered prompt, with one placeholder for each image
    length: int  # of the ids that the processor makes of it. A placeholder id after those is an ordinary token

    def inputs(self, processor: Any) -> dict[str, Any]:
        """The keywords of the model's own forward for this one prompt: `input_ids`, `pixel_values` and so on."""
        return process(processor, self.text, [image.open() for image in self.images])


def process(processor: Any, text: str, pictures: list[Any]) -> dict[str, Any]:
    """Calls the processor on one prompt, with the run's settings."""
    kwargs = getattr(processor, PROCESSOR_KWARGS, {})
    return dict(processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt", **kwargs))
