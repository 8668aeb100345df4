"""Self-training, less source-only, on skewed parts of a labelled target. Give it the options of a finished run_adda.py.

Each part is adapted on and scored alone, with the run's own source models and saved features.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from run_adda import parse_options
from weather.adapt.loop import adapt, macro_accuracy
from weather.adapt.section import AdaptationSection
from weather.adapt.selection import best
from weather.adapt.stages import split_stages
from weather.cli.options import settings_from
from weather.config import Adaptation
from weather.data.domains import list_domains, prepare_domains
from weather.models.weights import SECOND_PAPER, pretrained
from weather.runs.folder import open_run


def parts(labels: np.ndarray, classes: list[str], seed: int) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(seed)
    members = [np.flatnonzero(labels == label) for label in range(len(classes))]
    for label, name in enumerate(classes):
        few = round(len(members[label]) / 4 / (len(classes) - 1))
        yield (
            f"80% {name}",
            np.concatenate([m if i == label else rng.permutation(m)[:few] for i, m in enumerate(members)]),
        )
    for label, name in enumerate(classes):
        yield f"no {name}", np.flatnonzero((labels >= 0) & (labels != label))


def gains(section: AdaptationSection, arch: str, seed: int) -> Iterator[tuple[str, float]]:
    whole, classes = section.problem(arch, seed), section.domains.source.classes
    labels = section.domains.target.labels_in(classes)
    for name, part in parts(labels, classes, seed):
        features = whole.target_features[part]
        teacher = section.teacher(arch, features, split_stages(whole.model, arch).head(features).detach(), part)
        problem = replace(whole, target_features=features, pseudo_labels=teacher.labels)
        found = adapt("self-training", problem, section.settings, seed)
        before, after = (macro_accuracy(labels[part], found.predictions[epoch]) for epoch in (0, best(found.history)))
        yield name, 100 * (after - before)


def main() -> None:
    options = parse_options(None)
    settings = settings_from(Adaptation(), options)
    with open_run(options.out) as out:
        domains = prepare_domains(
            list_domains(options.source, options.target, [], settings.classes), out, settings.size, False
        )
        starts = pretrained(settings.backbones, settings.weights, SECOND_PAPER)
        section = AdaptationSection(out / "adda", domains, settings, starts, torch.device("cpu"))
        for arch in settings.backbones:
            by_seed = [dict(gains(section, arch, seed)) for seed in settings.seeds]
            for name in by_seed[0]:
                values = [found[name] for found in by_seed]
                print(f"{arch}, {name}: {np.mean(values):+.1f} points of macro accuracy; worst seed {min(values):+.1f}")


if __name__ == "__main__":
    main()
