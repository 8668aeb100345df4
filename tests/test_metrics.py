import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle
from weather.classify.intervals import accuracy_estimate, estimate
from weather.classify.metrics import marginal_scores, mean_and_sd, scores

from weather.classify.baselines import GRIDS, fit_baseline
from weather.report.classification import macro_note


@pytest.mark.filterwarnings("ignore:A single label")
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_scores_are_scikit_learns(pairs):
    labels, predicted = np.array(pairs).T
    found = scores(labels, predicted, 4)
    expected = oracle.precision_recall_fscore_support(
        labels, predicted, labels=np.unique(labels), average="macro", zero_division=0
    )
    assert [found[f"macro_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(expected[:3])
    assert found["confusion"].tolist() == oracle.confusion_matrix(labels, predicted, labels=range(4)).tolist()


def test_a_class_missing_from_the_test_set_keeps_the_others_in_place():
    found = scores(np.array([0, 2]), np.array([1, 2]), 3)
    np.testing.assert_array_equal(found["class_f1"], [0, np.nan, 1])
    assert found["macro_f1"] == 0.5
    assert macro_note({"macro_classes": ["a", "c"]}, ["a", "b", "c"]).startswith(
        "Macro scores cover a and c; no image of b"
    )


def test_marginals_sum_probabilities_before_the_argmax():
    found = marginal_scores(np.array([1]), np.array([[0.4, 0.3, 0.3]]), ["ClearNoon", "WetNight", "WetNoon"])
    assert (found["weather_accuracy"], found["time_accuracy"]) == (1, 0)


def test_undefined_values_are_left_out_and_the_sd_is_the_samples():
    assert mean_and_sd([1, 3, None, np.nan]) == {"mean": 2, "sd": pytest.approx(2**0.5), "n": 2}


@pytest.mark.parametrize("count", [20, 60])
def test_intervals_cover_the_truth_on_grouped_data_where_resampling_images_does_not(count):
    rng, grouped, naive = np.random.default_rng(count), [], []
    for trial in range(400):
        groups = np.repeat(np.arange(count), rng.integers(1, 9, count))
        values = rng.normal(size=count)[groups] + 0.5 * rng.normal(size=len(groups))
        found = estimate(values, groups, seed=trial)
        grouped.append(found["low"] < 0 < found["high"])
        naive.append(abs(values.mean()) < 1.96 * values.std() / len(values) ** 0.5)
    assert 0.92 <= np.mean(grouped) <= 0.98 and np.mean(naive) < 0.8


def test_no_interval_from_fewer_than_twenty_groups():
    assert estimate(np.arange(190), np.arange(190) // 10)["low"] is None
    assert estimate([*range(19), None], range(20))["low"] is None


def test_strata_keep_their_sizes():
    values = np.repeat([0, 1], 15)
    found = estimate(values, range(30), strata=values)
    assert found["low"] == found["high"] == 0.5


def test_a_perfect_score_is_not_certain():
    found = accuracy_estimate(np.ones(30, dtype=bool), range(30))
    assert (found["low"], found["high"]) == pytest.approx((0.8843, 1), abs=1e-4)


def test_baselines_select_on_validation_and_fit_on_training_alone():
    labels = np.arange(90) % 3
    features = np.random.default_rng(0).normal(size=(90, 5)) + 9 * labels[:, None]
    setting, model = fit_baseline("logistic", features, labels, np.arange(60), np.arange(60, 90))
    assert setting == GRIDS["logistic"][0]  # all tie, and the first is kept
    np.testing.assert_allclose(model[0].mean_, features[:60].mean(axis=0))
