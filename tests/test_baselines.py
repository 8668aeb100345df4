import weakref

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression

from weather.classify import baselines
from weather.classify.baselines import extra_trees, fit_baseline

TRAIN, VAL, TEST = np.split(np.arange(120), [60, 90])


def test_baselines_keep_the_first_of_equal_settings_and_fit_on_training_alone():
    labels = np.arange(120) % 3
    features = np.random.default_rng(0).normal(size=(120, 5)) + 9 * np.eye(3, 5)[labels]
    fitted = fit_baseline("logistic", features, labels, TRAIN, VAL, TEST)
    scaled = (features - features[TRAIN].mean(axis=0)) / features[TRAIN].std(axis=0)
    expected = LogisticRegression(C=0.01).fit(scaled[TRAIN], labels[TRAIN]).predict_proba(scaled[TEST])
    assert fitted.setting == 0
    np.testing.assert_allclose(fitted.probabilities, expected, atol=1e-6)


def test_validation_macro_f1_selects_and_neither_accuracy_nor_the_test_split(monkeypatch):
    labels = (np.arange(120) % 10 == 0).astype(int)
    wary = labels | (np.arange(120) % 30 > 25)  # finds every rare image, at four false alarms in thirty
    on_val_and_test = {
        0.01: (0 * labels, labels),
        0.1: (wary, 1 - labels),
        1: (0 * labels, labels),
        10: (1 - labels, labels),
    }

    def scripted(features, labels, held_out, setting):
        on_val, on_test = on_val_and_test[setting["C"]]
        return np.eye(2)[np.r_[on_val[VAL], on_test[TEST]]]

    monkeypatch.setattr(baselines, "logistic_regression", scripted)
    fitted = fit_baseline("logistic", np.zeros((120, 1)), labels, TRAIN, VAL, TEST)
    assert fitted.setting == 1 and fitted.probabilities.argmax(axis=1).tolist() == (1 - labels[TEST]).tolist()


@pytest.mark.parametrize("setting", baselines.GRIDS["extra-trees"][1:3])
def test_extra_trees_are_scikit_learns_one_forest_in_bounded_memory(monkeypatch, setting):
    features, labels = np.random.default_rng(0).normal(size=(500, 9)), np.arange(400) % 40
    whole = ExtraTreesClassifier(30, random_state=42, **setting).fit(features[:400], labels)
    alive, held, fit = weakref.WeakSet(), [], ExtraTreesClassifier.fit

    def fit_and_measure(forest, *arguments):
        alive.update(fit(forest, *arguments).estimators_)
        held.append(sum(tree.tree_.value.nbytes + 64 * tree.tree_.node_count for tree in alive))
        return forest

    monkeypatch.setattr(ExtraTreesClassifier, "fit", fit_and_measure)
    monkeypatch.setattr(baselines, "TREES", 30)
    monkeypatch.setattr(baselines, "FOREST_BYTES", 2**21 + 2**18)
    found = extra_trees(features[:400], labels, features[400:], setting)
    np.testing.assert_allclose(found, whole.predict_proba(features[400:]), atol=1e-12)
    assert len(held) > 1 and max(held) <= baselines.FOREST_BYTES
