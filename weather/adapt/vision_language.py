"""The frozen vision-language model behind the teacher, and the cache in which it embeds each image once."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from weather.config import TEACHER, Preprocessing
from weather.data.collection import Collection
from weather.data.images import read_image
from weather.errors import InputError
from weather.models.inference import evaluate
from weather.models.libraries.common import first_line, import_library
from weather.models.preprocessing import Preprocessor, Standard
from weather.models.runtime import Runtime
from weather.models.states import state_digest
from weather.runs import ranks
from weather.runs.files import DamagedFile, atomic, digest, remove_partials
from weather.runs.formats import encode_arrays, plain, read_arrays
from weather.runs.progress import progress

REVISION = 1  # rises whenever an image would get another embedding
BLOCK = 64  # images in a file of the cache
CHUNK_NAMES = "[0-9a-f]" * 16 + ".npz"  # nothing else in the folder is ours

logger = logging.getLogger(__name__)


@dataclass
class VisionLanguageModel:
    """SigLIP, CLIP, or another model of transformers that embeds images and texts in one space."""

    network: Any
    tokenizer: Any
    steps: Preprocessing
    digest: str  # of its weights and preprocessing
    runtime: Runtime

    @cached_property
    def inputs(self) -> Preprocessor:
        """Also moves the network to the device, which a run that finds its work done never needs."""
        dtype = torch.bfloat16 if self.runtime.uses_bfloat16 else torch.float32
        self.network.to(dtype).to(self.runtime.device)
        return Standard(self.steps, self.runtime.device, dtype)

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [texts, d]. SigLIP was trained on texts that are padded to its full length."""
        length = self.network.config.text_config.max_position_embeddings
        tokens = self.tokenizer(list(texts), padding="max_length", truncation=True, max_length=length)
        ids = torch.tensor(tokens["input_ids"]).to(self.inputs.device)
        return F.normalize(self.network.get_text_features(input_ids=ids).pooler_output.float().cpu())

    def embed_images(self, data: Collection, indices: np.ndarray) -> Tensor:
        """Unit vectors [images, d]. All ranks call this together, and share the images that the cache lacks."""
        folder = data.out / "cache" / f"teacher-{digest([REVISION, self.digest])[:8]}"

        def lacking() -> list[int]:
            remove_partials(folder)
            cached = _read_cache(folder)
            return list({data.ids[i]: i for i in indices.tolist() if data.ids[i] not in cached}.values())

        missing = ranks.on_first(lacking)
        blocks = ranks.deal([missing[start : start + BLOCK] for start in range(0, len(missing), BLOCK)])
        with progress("Embedding", sum(map(len, blocks)), "image") as bar:
            for block in blocks:
                ids = [data.ids[i] for i in block]
                embeddings = self._embed([data.samples[i].file for i in block])
                with atomic(folder / f"{digest(ids)[:16]}.npz") as partial:
                    partial.write_bytes(encode_arrays({"ids": np.array(ids), "embeddings": embeddings.numpy()}))
                bar.update(len(block))
        ranks.wait()
        cached = _read_cache(folder)
        return F.normalize(torch.from_numpy(np.stack([cached[data.ids[i]] for i in indices])))

    def _embed(self, files: Sequence[Path]) -> Tensor:
        inputs = self.inputs
        with ranks.threads() as pool:
            prepared = list(pool.map(lambda file: inputs.prepare(read_image(file)), files))
        return evaluate(
            lambda x: self.network.get_image_features(pixel_values=x).pooler_output.float(),
            lambda batch: inputs.stack([prepared[i] for i in batch]),
            np.arange(len(prepared)),
        )


def _read_cache(folder: Path) -> dict[str, np.ndarray]:
    """By pixel digest. A damaged file is deleted."""
    cached: dict[str, np.ndarray] = {}
    for chunk in sorted(folder.glob(CHUNK_NAMES)):
        try:
            arrays = read_arrays(chunk)
        except DamagedFile:
            logger.warning("The cache file %s is damaged; its images are embedded again.", chunk)
            chunk.unlink()
        else:
            cached.update(zip(arrays["ids"].tolist(), arrays["embeddings"], strict=True))
    return cached


def open_vision_language_model(source: str, runtime: Runtime) -> VisionLanguageModel:
    """A hub id or a folder. No code that comes with it is run."""
    transformers = import_library("transformers")
    remedy = (
        f"Give --teacher FOLDER with a copy of {TEACHER} (`hf download {TEACHER} --local-dir FOLDER` makes one), or "
        "run the paper's own protocol, which needs no teacher: --methods adda wa-adda --select oracle."
    )
    try:
        with torch.random.fork_rng([]), _quiet(transformers):
            network = transformers.AutoModel.from_pretrained(
                source, trust_remote_code=False, use_kernels=False, weights_only=True
            )
            # Read from tokenizer.json, since SigLIP's own class would need sentencepiece.
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
            processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # transformers raises its own errors, the hub's and those of each architecture
        raise InputError(f"Could not open the teacher {source} ({first_line(error)})\n{remedy}") from error
    size = getattr(getattr(network.config, "vision_config", None), "image_size", None)
    if not (size and hasattr(network, "get_image_features") and hasattr(network, "get_text_features")):
        raise InputError(f"The teacher {source} is no SigLIP or CLIP model for images of one size.\n{remedy}")
    steps = Preprocessing(size, "square", tuple(processor.image_mean), tuple(processor.image_std))
    identity = digest([state_digest(network.state_dict()), plain(steps), tokenizer.get_vocab()])
    return VisionLanguageModel(network.float().eval(), tokenizer, steps, identity, runtime)


@contextmanager
def _quiet(transformers: ModuleType) -> Iterator[None]:
    """It warns of token ids in SigLIP's published config that nothing uses."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
