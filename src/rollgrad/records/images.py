"""The images of a prompt."""

import io
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Image:
    """One picture, which is decoded only when it is used. Two with the same content are equal."""

    digest: str  # of its content
    source: str | bytes = field(compare=False, repr=False)  # the path of its file, or a file's content

    def open(self) -> Any:
        """As an upright RGB image of Pillow's."""
        from PIL import Image, ImageOps

        with Image.open(io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source) as stored:
            return ImageOps.exif_transpose(stored).convert("RGB")


@dataclass(frozen=True)
class PromptImages:
    """A prompt's images, with all that a processor needs to give the model's inputs for them."""

    images: tuple[Image, ...]
    text: str  # the rendered prompt, with one placeholder for each image
    length: int  # of the ids that the processor makes of it. A placeholder id after those is an ordinary token

    def inputs(self, processor: Any) -> dict[str, Any]:
        """The keywords of the model's own forward for this one prompt: `input_ids`, `pixel_values` and so on."""
        images = [[image.open() for image in self.images]]
        return dict(processor(text=[self.text], images=images, add_special_tokens=False, return_tensors="pt"))
