"""One evaluation protocol in the run folder: its split, its fitted models and their test probabilities."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from weather.classify.baselines import GRIDS, fit_baseline
from weather.classify.scoring import Fit, classification_tables, prediction_rows
from weather.config import BASELINE_SEED, Study
from weather.data.pictures import data_pictures
from weather.data.splits import Split
from weather.models.checkpoint import load_checkpoint, record_path, saved_cards
from weather.models.fits import fit, predict
from weather.models.inputs import Images, Preprocessing
from weather.models.states import state_digest
from weather.models.weights import Start
from weather.runs import ranks
from weather.runs.files import read_arrays, write_arrays, write_csv
from weather.runs.folder import claim, complete, write_results


def model_path(folder: Path, arch: str, seed: int, resize: str = "square") -> Path:
    return folder / "models" / f"{_model_name(arch, resize)}-seed{seed}.safetensors"


def _model_name(arch: str, resize: str) -> str:
    return arch if resize == "square" else f"{arch}-{resize}"


class Section:
    """Opening one freezes the split: from then on the folder takes only work on the same data and settings."""

    def __init__(self, folder: Path, split: Split, study: Study, starts: Sequence[Start], device: torch.device) -> None:
        self.folder, self.split, self.study, self.starts, self.device = folder, split, study, starts, device
        self.facts = split.facts() | {"size": study.size} | asdict(study.recipe)
        claim(folder / "conditions.json", self.facts | {f"{start.arch} weights": start.digest for start in starts})
        ranks.say(split.describe())
        ranks.on_first(lambda: split.write(folder / "split.csv"))

    def fit_networks(self) -> None:
        """Each architecture and seed; with `--resize pad`, each again with the aspect ratio kept."""
        units = {}
        for resize in dict.fromkeys(["square", self.study.resize]):
            images, preprocessing = self._images(resize), Preprocessing(self.study.size, resize)
            for start in self.starts:
                for seed in self.study.seeds:
                    units[model_path(self.folder, start.arch, seed, resize)] = partial(
                        fit, start=start, seed=seed, recipe=self.study.recipe, split=self.split, images=images,
                        preprocessing=preprocessing, device=self.device,
                    )  # fmt: skip
        complete(units, "Networks", "fit")

    def fit_baselines(self) -> None:
        def fit_and_test(name: str, path: Path) -> None:
            features, split = self.split.data.facts["colour"], self.split
            setting, model = fit_baseline(name, features, split.data.labels, split["train"], split["val"])
            about = {"model": name, "seed": BASELINE_SEED, "baseline": True, "setting": setting}
            write_arrays(
                path, {"probabilities": model.predict_proba(features[split["test"]]), "about": json.dumps(about)}
            )

        complete({self._baseline_path(name): partial(fit_and_test, name) for name in GRIDS}, "Colour baselines", "fit")

    def test(self) -> None:
        """Score every model that the folder holds, from earlier commands too, and write the tables."""
        cards = saved_cards(self.folder)
        images = {resize: self._images(resize) for resize in sorted({c.preprocessing.resize for c in cards.values()})}

        def test_network(checkpoint: Path, path: Path) -> None:
            model, card = load_checkpoint(checkpoint)
            resize = card.preprocessing.resize
            about = {"model": _model_name(card.arch, resize), "baseline": False, **card.training}
            about["weights_digest"] = state_digest(model.state_dict())
            probabilities = predict(model, card.preprocessing, images[resize], self.split["test"], self.device)
            write_arrays(path, {"probabilities": probabilities, "about": json.dumps(about)})

        units = {record_path(path, card, "scores"): partial(test_network, path) for path, card in cards.items()}
        complete(units, "Testing", "model")
        ranks.on_first(lambda: self._write_tables([*units, *map(self._baseline_path, GRIDS)]))

    def _write_tables(self, scored: list[Path]) -> None:
        saved = map(read_arrays, scored)
        fits = [Fit(json.loads(str(arrays["about"])), arrays["probabilities"]) for arrays in saved]
        data, test = self.split.data, self.split["test"]
        write_csv(self.folder / "predictions.csv", prediction_rows(data, test, fits))
        write_arrays(self.folder / "pictures.npz", data_pictures(data, self.split["train"]))
        weights = {f"{f.name}-seed{f.seed}": f.about["weights_digest"] for f in fits if not f.about["baseline"]}
        record = {
            "settings": {"size": self.study.size, **asdict(self.study.recipe)},
            "digests": {"data": data.digest, "split": self.split.digest, "weights": weights},
            "data": data.summary(),
            "protocol": self.split.protocol,
            "populations": self.split.counts(),
        }
        write_results(self.folder, record | classification_tables(data, test, fits))

    def _images(self, resize: str) -> Images:
        data = self.split.data
        return data.pixels if resize == "square" else data.recached(self.folder.parent, self.study.size, resize)

    def _baseline_path(self, name: str) -> Path:
        return self.folder / "scores" / f"{name}.npz"
