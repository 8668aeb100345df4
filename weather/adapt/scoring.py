"""What is computed once from each model in the adaptation folder: its predictions and its t-SNE."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from weather.adapt.domains import Domains
from weather.adapt.protocol import Source, checkpoint_name, teacher_unit
from weather.adapt.stages import split_stages
from weather.config import ADAPTATION_METHODS, Preprocessing
from weather.data.collection import Collection
from weather.models.checkpoint import CHECKPOINT, Checkpoint
from weather.models.inference import evaluate
from weather.models.preprocessing import reader
from weather.models.runtime import Runtime
from weather.records.adapt import Embedding, Predictions, Teaching
from weather.records.checkpoint import Adaptation, CheckpointInfo
from weather.runs.files import digest
from weather.runs.formats import array_format
from weather.runs.store import Store, Unit, complete

EMBEDDED = ("source-only", "adda", "wa-adda", "adabn")  # self-training leaves the features as they are
EMBEDDED_IMAGES = 300  # of each domain; images are in digest order, so that the first few are a fair sample
UNADAPTED = Adaptation(method="source-only", select="label-free", epoch=0)


@dataclass(frozen=True)
class Fitted:
    """A model, and the run that gave it."""

    checkpoint: Unit[Checkpoint]
    info: CheckpointInfo
    adaptation: Adaptation
    teacher: Unit[Teaching]
    epochs: np.ndarray  # the target's predictions [epochs + 1, N]

    @property
    def on_target(self) -> np.ndarray:
        return self.epochs[self.adaptation.epoch]


def fitted_models(store: Store, rule: str) -> list[Fitted]:
    """Those of earlier commands too, except those whose run was never finished."""
    finished = {unit.path for unit in store.saved("teachers/*.npz", array_format(Teaching))}
    epochs = {unit.path.stem: unit for unit in store.saved("epochs/*.npz", array_format(Predictions))}
    models = []
    for checkpoint in store.saved("models/*.safetensors", CHECKPOINT):
        info = checkpoint.load().info
        adaptation, source = info.training.adaptation or UNADAPTED, Source(info.arch, info.training.seed)
        teacher, method = teacher_unit(store, source), adaptation.chosen or adaptation.method
        run = Path(checkpoint_name(source, method, rule)).stem
        if teacher.path in finished and method == "source-only":
            models.append(Fitted(checkpoint, info, adaptation, teacher, teacher.load().unadapted[None]))
        elif teacher.path in finished and run in epochs:
            models.append(Fitted(checkpoint, info, adaptation, teacher, epochs[run].load().predictions))
    return sorted(
        models, key=lambda m: (m.info.arch, ADAPTATION_METHODS.index(m.adaptation.method), m.info.training.seed)
    )


def predict(
    store: Store, models: Sequence[Fitted], data: Collection, indices: np.ndarray, runtime: Runtime
) -> list[np.ndarray]:
    """Each model's class for each of these images."""

    def classify(model: Fitted) -> Predictions:
        logits = _outputs(model.checkpoint.load().network, model.info.preprocessing, data, indices, runtime)
        return Predictions(predictions=logits.argmax(axis=1))

    images, work = digest([data.ids[i] for i in indices]), {}
    for model in models:
        name = f"scores/{model.checkpoint.path.stem}-{images[:8]}.npz"
        work[store.unit(name, array_format(Predictions), {"scored": images}, [model.checkpoint])] = partial(
            classify, model
        )
    complete(work, "Scoring", "model")
    return [unit.load().predictions for unit in work]


def embed(store: Store, models: Sequence[Fitted], domains: Domains, runtime: Runtime) -> dict[str, np.ndarray]:
    """By `<backbone>/<method>`, the first seed's t-SNE. The source goes through the source encoder."""

    def project(model: Fitted) -> Embedding:
        from sklearn.manifold import TSNE

        encoder = split_stages(model.checkpoint.load().network, model.info.arch).encoder
        some = np.arange(len(domains.target))[:EMBEDDED_IMAGES]
        on_target = _outputs(encoder, model.info.preprocessing, domains.target, some, runtime)
        features = np.concatenate([model.teacher.load().source[:EMBEDDED_IMAGES], on_target])
        tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, init="random", random_state=0)
        return Embedding(points=tsne.fit_transform(features))

    units, work = {}, {}
    for model in models:
        key = f"{model.info.arch}/{model.adaptation.method}"
        if model.adaptation.method in EMBEDDED and key not in units:
            name = f"embeddings/{model.checkpoint.path.stem}.npz"
            units[key] = store.unit(name, array_format(Embedding), {}, [model.checkpoint, model.teacher])
            work[units[key]] = partial(project, model)
    complete(work, "t-SNE", "model")
    return {key: unit.load().points for key, unit in units.items()}


def _outputs(
    network: nn.Module, steps: Preprocessing, data: Collection, indices: np.ndarray, runtime: Runtime
) -> np.ndarray:
    return evaluate(runtime.frozen(network), reader(data.pixels, steps, runtime.device), indices).numpy()
