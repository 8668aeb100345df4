"""From images to a network's input, and from an input back to the picture that it shows."""

import pickle
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from weather.config import Preprocessing
from weather.data.images import read_image, resized
from weather.errors import InputError
from weather.runs import ranks

if TYPE_CHECKING:  # it brings SciPy and OpenCV, which predicting need not wait for
    from weather.data.collection import Collection

Transform = Callable[[Image.Image], Tensor]  # an RGB image -> a network's input [C, H, W]
Indices = np.ndarray | Sequence[int]

PROBE_SIZE = (640, 360)


class Images(Protocol):
    def __getitem__(self, indices: Any, /) -> np.ndarray: ...  # uint8 [n, size, size, 3]


def to_rgb(pixels: np.ndarray, device: torch.device) -> Tensor:
    """uint8 [N, H, W, 3] -> [N, 3, H, W] from 0 to 1, channels-last in memory."""
    return torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 255


def normalise(rgb: Tensor, steps: Preprocessing) -> Tensor:
    """[..., 3, H, W] from 0 to 1 -> the network's units."""
    return (rgb - rgb.new_tensor(steps.mean)[:, None, None]) / rgb.new_tensor(steps.std)[:, None, None]


def reader(images: Images, steps: Preprocessing, device: torch.device) -> Callable[[Indices], Tensor]:
    """A function from indices to the input for those images."""
    return lambda indices: normalise(to_rgb(images[indices], device), steps)


def noise_image(seed: int = 0) -> Image.Image:
    """Stands in for a photograph where a model or transform is probed: it has no symmetry and no flat area."""
    coarse = np.random.default_rng(seed).integers(0, 256, (18, 32, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(PROBE_SIZE, Image.Resampling.BICUBIC)


class Preprocessor(ABC):
    """Makes one network's inputs [N, C, H, W]."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    @abstractmethod
    def prepare(self, image: Image.Image) -> Any:
        """The work on one image, which any thread may do."""

    @abstractmethod
    def stack(self, prepared: Sequence[Any]) -> Tensor: ...

    @abstractmethod
    def read(self, data: "Collection", indices: Indices) -> Tensor: ...

    @abstractmethod
    def flat(self, colour: Sequence[float]) -> Tensor:
        """The input for an image of one colour, each channel from 0 to 1."""

    def of(self, *images: Image.Image) -> Tensor:
        return self.stack([self.prepare(image) for image in images])

    @cached_property
    def black(self) -> Tensor:
        return self.flat((0, 0, 0))

    @property
    def size(self) -> tuple[int, int]:
        return self.black.shape[2], self.black.shape[3]

    @cached_property
    def _mixing(self) -> Tensor:
        """[C, 3]: what full red, green and blue each add to the input's channels, in the middle of the picture."""
        height, width = self.size
        added = [self.flat(primary) - self.black for primary in np.eye(3).tolist()]
        return torch.cat(added)[:, :, height // 2, width // 2].T

    @cached_property
    def _unmixing(self) -> Tensor:
        """[3, C]. A grey input, which mixes the three colours into one, comes back as grey."""
        mixing = self._mixing.cpu()
        if torch.linalg.matrix_rank(mixing, rtol=0.01) < 3:
            return torch.linalg.pinv(mixing.sum(dim=1, keepdim=True)).expand(3, -1).to(self.device)
        return torch.linalg.pinv(mixing).to(self.device)

    def to_picture(self, x: Tensor) -> Tensor:
        """An input in its true colours [N, 3, H, W] from 0 to 1, whatever its scale and order of channels."""
        return torch.einsum("kc,nchw->nkhw", self._unmixing, x - self.black).clamp(0, 1)

    def from_picture(self, rgb: Tensor) -> Tensor:
        return torch.einsum("ck,nkhw->nchw", self._mixing, rgb) + self.black


class Standard(Preprocessor):
    """Our own resize, whose result the cache holds, and a normalisation."""

    def __init__(self, steps: Preprocessing, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.steps = steps

    def prepare(self, image: Image.Image) -> np.ndarray:
        return np.asarray(resized(image, self.steps.size, self.steps.resize))

    def stack(self, prepared: Sequence[np.ndarray]) -> Tensor:
        return self._normalised(np.stack(prepared))

    def read(self, data: "Collection", indices: Indices) -> Tensor:
        return self._normalised(data.pixels[indices])

    def flat(self, colour: Sequence[float]) -> Tensor:
        pixel = normalise(torch.tensor(colour, dtype=torch.float64)[None, :, None, None], self.steps)
        return pixel.to(self.dtype).to(self.device).repeat(1, 1, self.steps.size, self.steps.size)

    def _normalised(self, pixels: np.ndarray) -> Tensor:
        return normalise(to_rgb(pixels, self.device), self.steps).to(self.dtype)


class Custom(Preprocessor):
    """A model's own transform, which is given each file at its full size."""

    def __init__(self, transform: Transform, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.transform = transform
        try:
            self._shape = self.prepare(noise_image()).shape
        except InputError:
            raise
        except Exception as error:  # the user's own code may raise anything
            raise InputError(f"preprocess fails on a PIL image in RGB ({type(error).__name__}: {error}).") from error

    def prepare(self, image: Image.Image) -> Tensor:
        x = self.transform(image)
        if not isinstance(x, Tensor) or x.ndim != 3:
            raise InputError("preprocess must turn one PIL image into one tensor [C, H, W].")
        return x

    def stack(self, prepared: Sequence[Tensor]) -> Tensor:
        for x in prepared:
            if x.shape != self._shape:
                raise InputError(
                    f"preprocess must give one shape, not {list(self._shape)} and {list(x.shape)}. "
                    "End it with a resize or a crop to a fixed size."
                )
        return torch.stack(list(prepared)).to(self.dtype).to(self.device)

    def read(self, data: "Collection", indices: Indices) -> Tensor:
        with ranks.threads() as pool:
            return self.stack(list(pool.map(lambda i: self.prepare(read_image(data.samples[i].file)), indices)))

    def flat(self, colour: Sequence[float]) -> Tensor:
        return self.of(Image.new("RGB", PROBE_SIZE, tuple(round(255 * value) for value in colour)))


def preprocessor(
    steps: Preprocessing | Transform, device: torch.device, dtype: torch.dtype = torch.float32
) -> Preprocessor:
    return Standard(steps, device, dtype) if isinstance(steps, Preprocessing) else Custom(steps, device, dtype)


def refuse_random(transform: Transform) -> None:
    """One that draws from a global generator is tried many times, since a rare augmentation shows only rarely."""

    def generators() -> bytes:
        return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))

    image, before = noise_image(), generators()
    prepare = Custom(transform, torch.device("cpu"), torch.float32).prepare
    first = prepare(image.copy())
    for _ in range(30 if generators() == before else 1000):
        if not prepare(image.copy()).equal(first):
            raise InputError("preprocess is random. Give the transform for evaluation, without augmentation.")
