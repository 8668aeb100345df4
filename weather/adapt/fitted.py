"""A model in the adaptation folder, and what is computed from it once: its predictions and its t-SNE."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weather.accelerate import accelerate
from weather.adapt.section import AdaptationSection
from weather.adapt.stages import split_stages
from weather.config import ADAPTATION_METHODS
from weather.models.checkpoint import Card, load_checkpoint, record_path, saved_cards
from weather.runs.files import Arrays, Row, read_arrays, write_arrays

EMBEDDED_IMAGES = 300  # of each domain; images are in digest order, so that the first few are a fair sample


@dataclass(frozen=True)
class Fitted:
    section: AdaptationSection
    path: Path
    card: Card

    @property
    def about(self) -> Row:
        return self.card.training.get("adaptation", {"method": "source-only", "select": "label-free", "epoch": 0})

    @property
    def method(self) -> str:
        return self.about["method"]

    @property
    def seed(self) -> int:
        return self.card.training["seed"]

    def saved(self, kind: str) -> Path:
        return record_path(self.path, self.card, kind)

    def teacher(self) -> Arrays:
        return read_arrays(self.section.teacher_path(self.card.arch, self.seed))

    def epochs(self) -> np.ndarray:
        """The target's predictions [epochs + 1, N] in the run that gave this model."""
        if (method := self.about.get("chosen", self.method)) == "source-only":
            return self.teacher()["unadapted"][None]
        run = self.section.model_path(self.card.arch, method, self.seed)
        return read_arrays(self.section.epochs_path(run))["predictions"]

    def predict(self, path: Path) -> None:
        section, domains = self.section, self.section.domains
        fast = accelerate(load_checkpoint(self.path)[0].to(section.device))
        found = {"source": section.outputs(fast, domains.source, domains.split["val"]).argmax(dim=1).numpy()}
        found["target"] = self.epochs()[self.about["epoch"]]
        if test := domains.targets.get("target-test"):
            found["target-test"] = section.outputs(fast, test, np.arange(len(test))).argmax(dim=1).numpy()
        write_arrays(path, found)

    def embed(self, path: Path) -> None:
        """Source images go through the source encoder, and target images through the adapted one."""
        from sklearn.manifold import TSNE

        section, target = self.section, self.section.domains.target
        encoder = accelerate(split_stages(load_checkpoint(self.path)[0].to(section.device), self.card.arch).encoder)
        on_target = section.outputs(encoder, target, np.arange(len(target))[:EMBEDDED_IMAGES])
        features = np.concatenate([self.teacher()["source"][:EMBEDDED_IMAGES], on_target])
        tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, init="random", random_state=0)
        write_arrays(path, {"points": tsne.fit_transform(features)})


def fitted_models(section: AdaptationSection) -> list[Fitted]:
    """Those of earlier commands too, except source models whose teacher was never finished."""
    models = [Fitted(section, path, card) for path, card in saved_cards(section.folder).items()]
    models = [model for model in models if section.teacher_path(model.card.arch, model.seed).exists()]
    return sorted(models, key=lambda model: (model.card.arch, ADAPTATION_METHODS.index(model.method), model.seed))
