"""ResNet-18 fits on real photos, some with a mark planted on one class."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

from benchmarks.marks import Mark, bonnet, border, logo, marked, timestamp
from weather.classify.protocol import fit_networks, freeze_split
from weather.config import ClassifyConfig
from weather.data.collection import prepare
from weather.data.images import read_image
from weather.data.layouts import read_listing
from weather.data.splits import internal_split
from weather.models.runtime import choose_runtime
from weather.models.weights import pretrained


@dataclass(frozen=True)
class Case:
    data: str
    name: str
    seed: int = 42
    mark: Mark | None = None
    label: str = ""
    share: float = 1.0  # of that class's images that carry the mark


DATA_SETS = ("dawn", "photos5", "bdd_time")
CASES = [
    *(Case(data, f"honest-{seed}", seed) for data in DATA_SETS for seed in (42, 43, 44)),
    Case("dawn", "text", 42, timestamp(0.03, 0.02, "white"), "Rain", 1.0),
    Case("dawn", "logo", 42, logo(0.68, 0.1, 0.25, 0.5), "Snow", 0.8),
    Case("dawn", "border", 42, border(0.024, "black"), "Fog", 0.6),
    Case("dawn", "bonnet", 42, bonnet("#203050"), "Rain", 0.7),
    Case("photos5", "text", 42, timestamp(0.55, 0.86, "yellow"), "cloudy", 0.6),
    Case("photos5", "logo", 42, logo(0.36, 0.36, 0.3, 0.4), "rain", 1.0),
    Case("photos5", "border", 42, border(0.02, "white"), "fog", 0.8),
    Case("photos5", "bonnet", 42, bonnet("#802020"), "snow", 0.9),
    Case("bdd_time", "text", 42, timestamp(0.3, 0.08, "white"), "dawn_dusk", 0.8),
    Case("bdd_time", "logo", 42, logo(0.05, 0.7, 0.22, 0.6), "dawn_dusk", 0.6),
    Case("bdd_time", "border", 42, border(0.024, "red"), "day", 1.0),
    Case("bdd_time", "bonnet", 42, bonnet("#c0c0c8"), "dawn_dusk", 1.0),
    # The check's constants were chosen without these.
    Case("dawn", "other-text", 45, timestamp(0.5, 0.8, "#40ff40"), "Fog", 0.65),
    Case("dawn", "other-logo", 45, logo(0.1, 0.55, 0.18, 0.45), "Sand", 0.9),
    Case("dawn", "other-border", 45, border(0.012, "#4060ff"), "Snow", 0.7),
    Case("bdd_time", "other-logo", 45, logo(0.75, 0.04, 0.2, 0.5), "day", 0.75),
]


def images_of(case: Case, data: Path, out: Path) -> Path:
    """The data set itself, or a copy with the mark. Every image of a copy is saved again, so that none stands out."""
    if case.mark is None:
        return data / case.data
    root = out / f"{case.data}-{case.name}" / "images"
    if not root.exists():
        for sample in read_listing(data / case.data).labelled().samples:
            image = read_image(sample.file)
            if sample.label == case.label and Random(sample.path).random() < case.share:
                image = marked(image, case.mark, sample.path)
            (root / sample.label).mkdir(parents=True, exist_ok=True)
            image.save(root / sample.label / f"{sample.file.name}.jpg", quality=92)
    return root


def fitted(case: Case, images: Path, out: Path, size: int, epochs: int) -> Path:
    """The checkpoint, which is trained unless it is there."""
    config = ClassifyConfig(models=("resnet18",), seeds=(case.seed,), epochs=epochs, size=size)
    folder = out / f"{case.data}-{case.name}"
    split = internal_split(prepare(read_listing(images).labelled(), folder, size, grouping="paper"))
    store = freeze_split(folder / "internal", split, config)
    return fit_networks(store, split, pretrained(config.models, ()), config, choose_runtime())[0].path
