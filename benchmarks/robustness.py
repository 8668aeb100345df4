"""Self-training, less source-only, on skewed parts of a labelled target. Give it the options of a finished run_adda.py.

Each part is adapted on and scored alone, with the run's own source models and saved features.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from run_adda import parse_options
from weather.adapt.domains import list_domains, prepare_domains
from weather.adapt.loop import run_method
from weather.adapt.ours import our_methods
from weather.adapt.problem import Problem
from weather.adapt.protocol import freeze_domains, label_target, load_problem, train_sources
from weather.adapt.selection import macro_accuracy
from weather.adapt.stages import split_stages
from weather.adapt.teacher import teach
from weather.cli.options import config_from
from weather.config import AdaptConfig
from weather.models.runtime import choose_runtime
from weather.models.weights import SECOND_PAPER, pretrained
from weather.records.adapt import Features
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


def gain(whole: Problem, described: Features, labels: np.ndarray, part: np.ndarray, config: AdaptConfig) -> float:
    features = whole.target_features[part]
    logits = split_stages(whole.network, whole.arch).head(features).detach()
    source, target = torch.from_numpy(described.source), torch.from_numpy(described.target[part])
    teacher = teach(source, whole.source_labels, target, features, logits)
    problem = replace(whole, target_features=features, pseudo_labels=teacher.labels)
    adapted = run_method(our_methods(config)["self-training"], problem, seed=0)
    before, after = (macro_accuracy(labels[part], adapted.predictions[epoch]) for epoch in (0, adapted.epoch))
    return 100 * (after - before)


def main() -> None:
    given = parse_options(None)
    config, runtime = config_from(AdaptConfig(), given), choose_runtime("cpu")
    with open_run(given.out) as out:
        listings = list_domains(given.source, given.target, [], config.classes)
        domains = prepare_domains(listings, out, config.size, given.skip_bad, given.grouping)
        store = freeze_domains(out / "adda", domains, config)
        starts = pretrained(config.backbones, config.weights, SECOND_PAPER)
        sources = train_sources(store, domains, starts, config, runtime)
        for source, teacher in label_target(store, domains, starts, sources, config, runtime).items():
            whole = load_problem(domains, sources[source].load(), teacher.load(), runtime)
            for name, part in parts(domains.target_labels, domains.source.classes, source.seed):
                points = gain(whole, teacher.built_on[1].load(), domains.target_labels, part, config)
                print(f"{source.arch}, seed {source.seed}, {name}: {points:+.1f} points of macro accuracy")


if __name__ == "__main__":
    main()
