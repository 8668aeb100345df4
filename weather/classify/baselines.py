"""The two global-colour baselines of the first paper (section 3.3), on its 92 statistics."""

# scikit-learn takes a second to import, which only a run that fits baselines should pay.

import warnings

import numpy as np

from weather.config import BASELINE_SEED
from weather.records.classify import BaselineSetting, Probabilities
from weather.runs import ranks
from weather.stats import scores

TREES = 300
FOREST_BYTES = 2**28  # the most memory that fitted trees take at a time

GRIDS: dict[str, list[BaselineSetting]] = {
    "logistic": [{"C": c} for c in (0.01, 0.1, 1, 10)],
    "extra-trees": [{"max_features": f, "min_samples_leaf": leaf} for f in ("sqrt", 1.0) for leaf in (1, 5)],
}


def fit_baseline(
    name: str, features: np.ndarray, labels: np.ndarray, train: np.ndarray, val: np.ndarray, test: np.ndarray
) -> Probabilities:
    """Fitted on `train` alone, under the first setting of the grid with the highest validation macro-F1."""
    predict = logistic_regression if name == "logistic" else extra_trees
    held_out = features[np.concatenate([val, test])]
    outcomes = [predict(features[train], labels[train], held_out, setting) for setting in GRIDS[name]]
    best = np.argmax([scores(labels[val], outcome[: len(val)].argmax(axis=1)).macro_f1 for outcome in outcomes])
    return Probabilities(probabilities=outcomes[best][len(val) :], setting=int(best))


def logistic_regression(
    features: np.ndarray, labels: np.ndarray, held_out: np.ndarray, setting: BaselineSetting
) -> np.ndarray:
    """The probabilities of `held_out`, with a column for each label that occurs."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    logistic = LogisticRegression(solver="lbfgs", max_iter=2000, random_state=BASELINE_SEED, **setting)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the iteration limit is part of the protocol
        return make_pipeline(StandardScaler(), logistic).fit(features, labels).predict_proba(held_out)


def extra_trees(features: np.ndarray, labels: np.ndarray, held_out: np.ndarray, setting: BaselineSetting) -> np.ndarray:
    """The same, from one forest that is grown a few trees at a time: each node holds a count for every class."""
    from sklearn.ensemble import ExtraTreesClassifier

    tree_bytes = 2 * len(labels) * (64 + 8 * (labels.max() + 1))
    at_a_time = max(1, int(FOREST_BYTES // tree_bytes))
    seeds = np.random.RandomState(BASELINE_SEED)
    votes = np.zeros((len(held_out), len(np.unique(labels))))
    for grown in range(0, TREES, at_a_time):
        count = min(at_a_time, TREES - grown)
        forest = ExtraTreesClassifier(count, bootstrap=False, random_state=seeds, n_jobs=ranks.cores(), **setting)
        # Threads would add up the trees' votes in no fixed order.
        votes += count * forest.fit(features, labels).set_params(n_jobs=1).predict_proba(held_out)
    return votes / TREES
