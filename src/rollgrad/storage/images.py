"""The image files beside a run's logs: the originals for the rollouts file, and thumbnails for the logged samples."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rollgrad.image_files import opened, thumbnail
from rollgrad.records import Image, Rollout, Trajectory
from rollgrad.records.rollouts_file import format_rollout
from rollgrad.storage.atomic import replacing

THUMBNAILS = "thumbnails"


def rollout_lines(rollout: Rollout, folder: Path) -> Iterator[str]:
    """The lines of the rollouts file in `folder`. Their images are written there first, each once."""
    names = {}
    for image in _images_of(rollout.trajectories):
        with opened(content := image.content()) as stored:
            names[image] = f"images/{image.digest}.{stored.format.lower()}"
        _write_once(folder / names[image], content)
    yield from format_rollout(rollout, names)


def thumbnail_name(image: Image) -> str:
    return f"{THUMBNAILS}/{image.digest}.jpeg"


def write_thumbnails(names: set[str], trajectories: Iterable[Trajectory], folder: Path) -> None:
    """For those of the trajectories' images whose `thumbnail_name` is in `names`."""
    for image in _images_of(trajectories):
        if (name := thumbnail_name(image)) in names and not (folder / name).exists():
            _write_once(folder / name, thumbnail(image.content()))


def _images_of(trajectories: Iterable[Trajectory]) -> Iterable[Image]:
    return dict.fromkeys(image for t in trajectories if t.images for image in t.images.images)


def _write_once(path: Path, content: bytes) -> None:
    """Its name is its content's digest, so a file that is there is the same."""
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(content)
