import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from weather.classify.tables import marginal_scores
from weather.records.common import Spread
from weather.report.scores import macro_note
from weather.stats import better_order, bootstrap, paired_difference, scores, share, spread


@pytest.mark.filterwarnings("ignore:A single label")
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_scores_are_scikit_learns(pairs):
    labels, predicted = np.array(pairs).T
    found = scores(labels, predicted, 4)
    expected = oracle.precision_recall_fscore_support(
        labels, predicted, labels=np.unique(labels), average="macro", zero_division=0
    )
    assert [found.macro_precision, found.macro_recall, found.macro_f1] == pytest.approx(expected[:3])
    assert found.confusion == oracle.confusion_matrix(labels, predicted, labels=range(4)).tolist()


def test_a_class_missing_from_the_test_set_keeps_the_others_in_place():
    found = scores(np.array([0, 2]), np.array([1, 2]), 3)
    assert found.class_f1 == [0, None, 1]
    assert found.macro_f1 == 0.5
    assert macro_note(["a", "c"], ["a", "b", "c"]).startswith("Macro scores cover a and c; no image of b")


def test_marginals_sum_probabilities_before_the_argmax():
    found = marginal_scores(np.array([1]), np.array([[0.4, 0.3, 0.3]]), ["ClearNoon", "WetNight", "WetNoon"])
    assert (found["weather"].accuracy, found["time"].accuracy) == (1, 0)


def test_undefined_values_are_left_out_and_the_sd_is_the_samples():
    assert spread([1, 3, None, np.nan]) == Spread(mean=2, sd=pytest.approx(2**0.5), n=2)


@pytest.mark.parametrize("count", [20, 60])
def test_intervals_cover_the_truth_on_grouped_data_where_resampling_images_does_not(count):
    rng, grouped, naive = np.random.default_rng(count), [], []
    for _ in range(400):
        groups = np.repeat(np.arange(count), rng.integers(1, 9, count))
        values = rng.normal(size=count)[groups] + 0.5 * rng.normal(size=len(groups))
        found = bootstrap(values, groups)
        grouped.append(found.low < 0 < found.high)
        naive.append(abs(values.mean()) < 1.96 * values.std() / len(values) ** 0.5)
    assert 0.92 <= np.mean(grouped) <= 0.98 and np.mean(naive) < 0.8


def test_no_interval_from_fewer_than_twenty_groups():
    assert bootstrap(np.arange(190), np.arange(190) // 10).low is None
    assert bootstrap([*range(19), None], range(20)).low is None


def test_strata_keep_their_sizes():
    values = np.repeat([0, 1], 15)
    found = bootstrap(values, range(30), strata=values)
    assert found.low == found.high == 0.5


def test_a_perfect_score_is_not_certain():
    found = share(np.ones(30, dtype=bool), range(30))
    assert (found.low, found.high) == pytest.approx((0.8843, 1), abs=1e-4)


def test_a_bootstrap_of_twenty_groups_is_as_wide_as_students_interval():
    values = np.random.default_rng(0).normal(size=20)
    values = np.r_[values[:10], -values[:10]]
    found = bootstrap(values, range(20))
    assert (found.high - found.low) / 2 == pytest.approx(2.093 * values.std(ddof=1) / 20**0.5, rel=0.04)


def test_a_ratio_is_of_sums_and_not_a_mean_of_ratios():
    assert bootstrap([1, 0], [0, 1], per=[1, 3]).mean == 0.25


def test_one_hundred_images_have_the_exact_bounds():
    lows = [share(np.arange(100) >= errors, range(100)).low for errors in (0, 1)]
    assert lows == pytest.approx([0.964, 0.946], abs=5e-4)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=40), st.data())
def test_an_error_never_raises_a_bound(images, data):
    groups, hits = np.array(images).T
    worse = hits.copy()
    worse[data.draw(st.integers(0, len(hits) - 1))] = 0
    before, after = share(hits, groups), share(worse, groups)
    assert after.low <= before.low and after.high <= before.high and after.low <= after.mean <= after.high


def test_copies_do_not_narrow_an_interval():
    hits, other = np.arange(30) > 2, np.arange(30) % 4 > 0
    for interval, columns in ((share, [hits]), (paired_difference, [hits, other])):
        alone = interval(*columns, np.arange(30))
        copied = interval(*(column.repeat(5) for column in columns), np.arange(30).repeat(5))
        assert (copied.low, copied.high, copied.groups) == pytest.approx((alone.low, alone.high, 30))


def group_sizes(kind, count, rng):
    sizes = np.ceil(rng.lognormal(0, 1.2, count)).astype(int) if kind == "skewed" else rng.integers(1, 9, count)
    if kind == "one large":
        sizes[0] = sizes.sum() // 4
    return sizes


@pytest.mark.parametrize("accuracy", [0.9, 0.99, 0.999])
@pytest.mark.parametrize(
    ("count", "kind", "clustered"),
    [(13, "uneven", 0), (13, "skewed", 1), (60, "skewed", 0.5), (200, "one large", 1), (500, "uneven", 1)],
)
def test_accuracy_intervals_and_paired_differences_cover_94_percent(count, kind, clustered, accuracy):
    """`clustered` is the share of the groups whose images are all right or all wrong together."""
    rng = np.random.default_rng(count)
    groups = np.repeat(np.arange(count), group_sizes(kind, count, rng))

    def hits(accuracy):
        together = rng.random(count) < clustered
        return np.where(together[groups], rng.random(count)[groups], rng.random(len(groups))) < accuracy

    covered = []
    for _ in range(600):
        ours = hits(accuracy)
        alone, paired = share(ours, groups), paired_difference(ours, hits(0.95), groups)
        covered.append([alone.low <= accuracy <= alone.high, paired.low <= accuracy - 0.95 <= paired.high])
    assert np.mean(covered, axis=0).min() >= 0.94


def test_a_paired_difference_has_its_sign_and_in_a_large_sample_the_normal_width():
    place = np.arange(10_000)
    hits, other = place >= 2000, (place < 2000) | (place >= 5000)
    found, opposite = paired_difference(hits, other, place), paired_difference(other, hits, place)
    half = 1.96 * ((0.5 - 0.1**2) / 10_000) ** 0.5
    assert (found.low, found.mean, found.high) == pytest.approx((0.1 - half, 0.1, 0.1 + half), abs=3e-4)
    assert (opposite.low, opposite.high) == pytest.approx((-found.high, -found.low))


def test_two_models_that_never_differ_are_not_proved_equal():
    found = paired_difference(np.ones(100), np.ones(100), range(100))
    assert (found.low, found.high) == pytest.approx((-0.036, 0.036), abs=5e-4)


def test_another_class_order_is_named_only_if_it_is_clearly_and_mostly_right():
    labels, classes = np.arange(600) % 3, ["a", "b", "c"]
    turned = (labels + 1) % 3
    found = better_order(labels, turned, range(600), classes)
    assert (found.class_names, found.accuracy) == (["c", "a", "b"], 1)
    assert better_order(labels, labels, range(600), classes) is None
    assert better_order(labels[:3], turned[:3], range(3), classes) is None
    assert better_order(labels, np.where(np.arange(600) < 360, turned, labels), range(600), classes) is None
