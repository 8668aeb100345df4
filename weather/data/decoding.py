"""The one loop that decodes many images, on every core."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from PIL import Image

from weather.data.images import ImageLike, UnreadableImage, as_image
from weather.runs import ranks
from weather.runs.progress import progress

BLOCK = 256  # images held in memory at a time

T = TypeVar("T")


@dataclass(frozen=True)
class Block(Generic[T]):
    """Both are keyed by an image's place in the sequence."""

    decoded: dict[int, T]
    unreadable: dict[int, str]  # the cause


def decode_blocks(images: Sequence[ImageLike], convert: Callable[[Image.Image], T], title: str) -> Iterator[Block[T]]:
    """`convert` of each image, a block at a time."""

    def decode(image: ImageLike) -> T:
        return convert(as_image(image))

    with ranks.threads() as pool, progress(title, len(images), "image") as bar:
        for start in range(0, len(images), BLOCK):
            jobs = {i: pool.submit(decode, images[i]) for i in range(start, min(start + BLOCK, len(images)))}
            block: Block[T] = Block({}, {})
            for i, job in jobs.items():
                try:
                    block.decoded[i] = job.result()
                except UnreadableImage as error:
                    block.unreadable[i] = error.cause
            yield block
            bar.update(len(jobs))
