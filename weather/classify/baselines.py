"""The two global-colour baselines of the first paper (section 3.3), on its 92 statistics."""

import warnings
from typing import Any

import numpy as np

from weather.classify.metrics import macro_f1
from weather.config import BASELINE_SEED
from weather.runs import ranks
from weather.runs.files import Row

GRIDS: dict[str, list[Row]] = {
    "logistic": [{"C": c} for c in (0.01, 0.1, 1, 10)],
    "extra-trees": [{"max_features": f, "min_samples_leaf": leaf} for f in ("sqrt", 1.0) for leaf in (1, 5)],
}


def fit_baseline(name: str, features: np.ndarray, labels: np.ndarray, train: np.ndarray, val: np.ndarray) -> tuple:
    """The first setting of the grid with the highest validation macro-F1, and its model, fitted on `train` alone."""
    best: tuple[float, Row, Any] = (-1, {}, None)
    for setting in GRIDS[name]:
        model = _fit(name, setting, features[train], labels[train])
        score = macro_f1(labels[val], model.predict(features[val]))
        if score > best[0]:
            best = score, setting, model
    return best[1:]


def _fit(name: str, setting: Row, features: np.ndarray, labels: np.ndarray) -> Any:
    # scikit-learn takes a second to import, which only a run that fits baselines should pay.
    from sklearn.ensemble import ExtraTreesClassifier
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the iteration limit is part of the protocol
        if name == "logistic":
            logistic = LogisticRegression(solver="lbfgs", max_iter=2000, random_state=BASELINE_SEED, **setting)
            return make_pipeline(StandardScaler(), logistic).fit(features, labels)
        trees = ExtraTreesClassifier(300, bootstrap=False, random_state=BASELINE_SEED, n_jobs=ranks.cores(), **setting)
        # Threads would add up the trees' votes in no fixed order.
        return trees.fit(features, labels).set_params(n_jobs=1)
