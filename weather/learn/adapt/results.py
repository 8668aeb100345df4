"""The second paper's tables and t-SNE, for every model that the folder holds. Target labels are read only here."""

from functools import partial
from pathlib import Path

import numpy as np

from weather import ranks
from weather.data.collection import Collection
from weather.learn.adapt.loop import best, macro_accuracy
from weather.learn.adapt.section import AdaptationSection
from weather.learn.adapt.stages import split_stages
from weather.learn.checkpoint import Card, load_checkpoint, read_card
from weather.learn.metrics import mean_and_sd, scores
from weather.learn.speed import accelerate
from weather.runs import complete, write_results
from weather.settings import ADAPTATION_METHODS
from weather.storage import Arrays, Row, read_arrays, write_arrays, write_csv

EMBEDDED = ("source-only", "adda", "wa-adda", "adabn")  # self-training leaves the features as they are
EMBEDDED_IMAGES = 300  # of each domain


def write_adaptation(section: AdaptationSection) -> None:
    checkpoints = ranks.on_first(lambda: sorted(section.folder.glob("models/*.safetensors")))
    cards = {path: read_card(path) for path in checkpoints}
    cards = {
        path: card for path, card in cards.items() if section.teacher_path(card.arch, card.training["seed"]).exists()
    }
    first_seed = {
        card.arch: min(c.training["seed"] for c in cards.values() if c.arch == card.arch) for card in cards.values()
    }
    scored = {path: section.folder / "scores" / f"{path.stem}-{card.checksum[:8]}.npz" for path, card in cards.items()}
    embedded = {
        f"{card.arch}/{_about(card)['method']}": (path, section.folder / "embeddings" / scored[path].name)
        for path, card in cards.items()
        if card.training["seed"] == first_seed[card.arch] and _about(card)["method"] in EMBEDDED
    }
    units = {saved: partial(_score, section, path) for path, saved in scored.items()}
    complete(units | {saved: partial(_embed, section, path) for path, saved in embedded.values()}, "Scoring", "model")

    def write() -> None:
        runs = [(card, read_arrays(scored[path])) for path, card in cards.items()]
        runs.sort(
            key=lambda run: (run[0].arch, ADAPTATION_METHODS.index(_about(run[0])["method"]), run[0].training["seed"])
        )
        _write_tables(section, runs)
        points = {
            f"{name}/{key}": rows for name, (_, saved) in embedded.items() for key, rows in read_arrays(saved).items()
        }
        source, target = _embedded_images(section)
        labels = (
            section.domains.source.labels[section.domains.split["train"]][source],
            _labels(section, "target")[target],
        )
        write_arrays(section.folder / "pictures.npz", points | dict(zip(("source", "target"), labels, strict=True)))

    ranks.on_first(write)


def _about(card: Card) -> Row:
    return card.training.get("adaptation", {"method": "source-only", "select": "label-free", "epoch": 0})


def _labels(section: AdaptationSection, name: str) -> np.ndarray:
    """-1 for the images that are not scored."""
    domains = section.domains
    return np.where(domains.scored[name], domains.targets[name].labels_in(domains.source.classes), -1)


def _epochs(section: AdaptationSection, card: Card) -> np.ndarray:
    """The target's predictions [epochs + 1, N] in the run that gave this model."""
    about, seed = _about(card), card.training["seed"]
    if (method := about.get("chosen", about["method"])) == "source-only":
        return read_arrays(section.teacher_path(card.arch, seed))["unadapted"][None]
    return read_arrays(section.epochs_path(section.model_path(card.arch, method, seed)))["predictions"]


def _score(section: AdaptationSection, checkpoint: Path, path: Path) -> None:
    (model, card), domains = load_checkpoint(checkpoint), section.domains
    fast = accelerate(model.to(section.device))
    found = {"source": section.outputs(fast, domains.source, domains.split["val"]).argmax(dim=1).numpy()}
    found["target"] = _epochs(section, card)[_about(card)["epoch"]]
    if test := domains.targets.get("target-test"):
        found["target-test"] = section.outputs(fast, test, np.arange(len(test))).argmax(dim=1).numpy()
    write_arrays(path, found)


def _embedded_images(section: AdaptationSection) -> list[np.ndarray]:
    """Images are in digest order, so that the first few are a fair sample."""
    counts = len(section.domains.split["train"]), len(section.domains.target)
    return [np.arange(min(count, EMBEDDED_IMAGES)) for count in counts]


def _embed(section: AdaptationSection, checkpoint: Path, path: Path) -> None:
    """Source images go through the source encoder, and target images through the adapted one."""
    from sklearn.manifold import TSNE

    (model, card), (source, target) = load_checkpoint(checkpoint), _embedded_images(section)
    encoder = accelerate(split_stages(model.to(section.device), card.arch).encoder)
    saved = read_arrays(section.teacher_path(card.arch, card.training["seed"]))
    features = np.concatenate([saved["source"][source], section.outputs(encoder, section.domains.target, target)])
    tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, init="random", random_state=0)
    write_arrays(path, {"points": tsne.fit_transform(features)})


def _prediction_rows(data: Collection, classes: list[str], about: Row, predicted: np.ndarray) -> list[Row]:
    rows = [
        {key: about[key] for key in ("backbone", "method", "seed")}
        | {"path": sample.path, "label": sample.label, "predicted": classes[choice]}
        | {"select": about["select"], "folder": sample.folder}
        for sample, choice in zip(data.samples, predicted, strict=True)
    ]
    return sorted(rows, key=lambda row: (row["folder"], row["path"]))


def _run_row(section: AdaptationSection, card: Card, predicted: Arrays) -> Row:
    domains, about = section.domains, _about(card)
    truth = {"source": domains.source.labels[domains.split["val"]]} | {
        name: _labels(section, name) for name in domains.targets
    }
    teacher = read_arrays(section.teacher_path(card.arch, card.training["seed"]))
    row = {"backbone": card.arch, "seed": card.training["seed"], "start": card.training["start"], **about}
    row |= {"shift": teacher["shift"], "regime": teacher["regime"], "checksum": card.checksum}
    row["predicted_shares"] = np.bincount(predicted["target"], minlength=len(card.classes)) / len(predicted["target"])
    for name, labels in truth.items():
        if (known := labels >= 0).any():
            found = scores(labels[known], predicted[name][known], len(card.classes))
            row[name] = {
                "macro": found["macro_recall"],
                "overall": found["accuracy"],
                "by_class": found["class_recall"],
            }
    if "history" in about and "target" in row:
        history = [
            epoch | {"macro": macro_accuracy(truth["target"], choices)}
            for epoch, choices in zip(about["history"], _epochs(section, card), strict=True)
        ]
        label_free, oracle = (history[best(history, by)]["macro"] for by in ("label_free_score", "macro"))
        row |= {"history": history, "label_free": label_free, "oracle": oracle, "last": history[-1]["macro"]}
        row["flattery"] = oracle - label_free
    return row


def _summary(runs: list[Row]) -> Row:
    first = runs[0]
    row = {key: first[key] for key in ("backbone", "method", "select")} | {"seeds": [run["seed"] for run in runs]}
    for name in ("source", "target", "target-test"):
        if name in first:
            row[name] = {key: mean_and_sd([run[name][key] for run in runs]) for key in ("macro", "overall")}
            row[name]["by_class"] = np.mean([run[name]["by_class"] for run in runs], axis=0)
    return row | {
        key: mean_and_sd([run[key] for run in runs])
        for key in ("label_free", "oracle", "last", "flattery")
        if key in first
    }


def _write_tables(section: AdaptationSection, found: list[tuple[Card, Arrays]]) -> None:
    domains, classes = section.domains, section.domains.source.classes
    runs = [_run_row(section, card, predicted) for card, predicted in found]
    for name, data in domains.targets.items():
        rows = [
            row
            for run, (_, saved) in zip(runs, found, strict=True)
            for row in _prediction_rows(data, classes, run, saved[name])
        ]
        write_csv(section.folder / ("predictions.csv" if name == "target" else "test_predictions.csv"), rows)
    models = dict.fromkeys((run["backbone"], run["method"]) for run in runs)
    record = {
        "settings": section.conditions
        | {"backbones": sorted({run["backbone"] for run in runs}), "seeds": sorted({run["seed"] for run in runs})},
        "digests": {"data": domains.source.digest, "split": domains.split.digest}
        | {name: data.digest for name, data in domains.targets.items()}
        | {"weights": {f"{run['backbone']}-{run['method']}-seed{run['seed']}": run.pop("checksum") for run in runs}},
        "data": domains.target.summary(),
        "source_data": domains.source.summary(),
        "classes": classes,
        "domains": domains.counts,
        "populations": domains.split.counts(),
        "seen_in_target": domains.seen_in_target,
        "runs": runs,
        "models": [_summary([run for run in runs if (run["backbone"], run["method"]) == model]) for model in models],
    }
    write_results(section.folder, record)
