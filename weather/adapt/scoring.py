"""What is computed once from each model in the adaptation folder: its predictions and its t-SNE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from weather.adapt.domains import Domains
from weather.adapt.protocol import epochs_name, teacher_name
from weather.adapt.sources import UNADAPTED, Source, model_name, trained_source
from weather.adapt.stages import splitter_for
from weather.config import ADAPTATION_METHODS
from weather.data.collection import Collection
from weather.models.checkpoint import CHECKPOINT
from weather.models.inference import evaluate
from weather.models.model import Model
from weather.models.runtime import Runtime
from weather.records.adapt import Embedding, Predictions, Teaching
from weather.records.checkpoint import Adaptation
from weather.runs.files import digest
from weather.runs.formats import array_format
from weather.runs.store import Store, Unit, complete

EMBEDDED = ("source-only", "adda", "wa-adda", "auto")
EMBEDDED_IMAGES = 300  # of each domain; images are in digest order, so that the first few are a fair sample


@dataclass(frozen=True)
class Fitted:
    """A model, and the run that gave it."""

    source: Source
    unit: Unit
    adaptation: Adaptation
    teaching: Teaching | None
    epochs: np.ndarray  # the predictions [epochs + 1, n] for the first n target images
    on_target: np.ndarray  # the selected epoch's, for all of them

    def open(self) -> Model:
        model = self.source.open()
        return replace(model, network=self.unit.load().network) if self.adaptation.epoch else model


def saved_sources(store: Store, domains: Domains, runtime: Runtime) -> list[Source]:
    """Those of earlier commands too."""
    units = store.saved("models/*-source-only-seed*.safetensors", CHECKPOINT)
    return [trained_source(unit, domains, runtime) for unit in units]


def fitted_models(store: Store, sources: Sequence[Source], domains: Domains, rule: str) -> list[Fitted]:
    """Each unadapted model, and its copies from this and earlier commands, unless their run was never finished."""
    bare = [Fitted(source, source.unit, UNADAPTED, None, np.zeros(0), np.zeros(0)) for source in sources]
    models = []
    for model, predicted in zip(bare, predict(store, bare, domains.target), strict=True):
        taught = store.saved(teacher_name(model.source), array_format(Teaching))
        teaching = taught[0].load() if taught else None
        unadapted = replace(model, teaching=teaching, epochs=predicted[None], on_target=predicted)
        models += _with_copies(store, unadapted, domains.target, rule)
    return sorted(models, key=lambda m: (m.source.arch, ADAPTATION_METHODS.index(m.adaptation.method), m.source.seed))


def _with_copies(store: Store, unadapted: Fitted, target: Collection, rule: str) -> list[Fitted]:
    source, by_method = unadapted.source, {"source-only": unadapted}
    for method in ADAPTATION_METHODS[1:]:
        for unit in store.saved(model_name(source.arch, source.seed, method, rule), source.format):
            model = replace(unadapted, unit=unit, adaptation=unit.load().adaptation)
            if model.adaptation.chosen in by_method:
                by_method[method] = replace(by_method[model.adaptation.chosen], unit=unit, adaptation=model.adaptation)
            for epochs in store.saved(epochs_name(unit), array_format(Predictions)):
                by_method[method] = _with_epochs(store, model, epochs.load().predictions, target)
    return list(by_method.values())


def _with_epochs(store: Store, model: Fitted, epochs: np.ndarray, target: Collection) -> Fitted:
    """The model comes with the unadapted one's predictions. Images beyond the sample are scored here, once."""
    on_target = model.on_target
    if model.adaptation.epoch:
        on_target = epochs[model.adaptation.epoch]
    if len(on_target) < len(target):
        [rest] = predict(store, [model], target, np.arange(len(on_target), len(target)))
        on_target = np.concatenate([on_target, rest])
    return replace(model, epochs=epochs, on_target=on_target)


def predict(
    store: Store, models: Sequence[Fitted], data: Collection, indices: np.ndarray | None = None
) -> list[np.ndarray]:
    """Each model's class for each of these images, or for all."""
    scored = np.arange(len(data)) if indices is None else indices

    def classify(model: Fitted) -> Predictions:
        return Predictions(predictions=model.open().logits(data, scored).argmax(dim=1).numpy())

    images, work = digest([data.ids[i] for i in scored]), {}
    for model in models:
        name = f"scores/{model.unit.path.stem}-{images[:8]}.npz"
        work[store.unit(name, array_format(Predictions), {"scored": images}, [model.unit])] = partial(classify, model)
    complete(work, "Scoring", "model")
    return [unit.load().predictions for unit in work]


def embed(store: Store, models: Sequence[Fitted], domains: Domains) -> dict[str, np.ndarray]:
    """By `<backbone>/<method>`, the first seed's t-SNE. Under ADDA the source goes through the source encoder."""

    def project(model: Fitted) -> Embedding:
        from sklearn.manifold import TSNE

        for_source = model.open() if model.adaptation.method == "auto" else model.source.open()
        on_source = _features(for_source, domains.source.data, domains.source["train"])
        on_target = _features(model.open(), domains.target, np.arange(len(domains.target)))
        features = np.concatenate([on_source, on_target])
        tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, init="random", random_state=0)
        return Embedding(points=tsne.fit_transform(features))

    units, work = {}, {}
    for model in models:
        key = f"{model.source.arch}/{model.adaptation.method}"
        if model.adaptation.method in EMBEDDED and key not in units:
            units[key] = store.unit(f"embeddings/{model.unit.path.stem}.npz", array_format(Embedding), {}, [model.unit])
            work[units[key]] = partial(project, model)
    complete(work, "t-SNE", "model")
    return {key: unit.load().points for key, unit in units.items()}


def _features(model: Model, data: Collection, indices: np.ndarray) -> np.ndarray:
    encoder = model.runtime.frozen(splitter_for(model)(model.network).encoder)
    return evaluate(encoder, partial(model.inputs.read, data), indices[:EMBEDDED_IMAGES]).numpy()
