"""The teacher's rule, on made-up embeddings in which each class lies along its name's axis."""

import numpy as np
import pytest

from weather.adapt.embedding import prompts
from weather.adapt.teacher import Embedded, modularity, teach

AXES = np.eye(200)
NAMES, NONSENSE = AXES[:3], AXES[10:13]


def images(counts, seed, gap=8.0, offset=0):
    """Classes that also differ in ways of which no name knows, as scenes do."""
    labels = np.repeat(range(3), counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), 200))
    return noise + gap * AXES[labels] + 6 * AXES[20 + labels] + offset, labels


def taught(counts, names=NAMES, source=True, known=True, skill=1.0, bias=(0, 0, 0), **target_options):
    """The teaching, its accuracy, and that of an unadapted model of some skill and bias."""
    target, truth = images(counts, 1, **target_options)
    own = skill * np.eye(3)[truth] + bias + np.random.default_rng(2).normal(size=(len(truth), 3))
    teaching = teach(Embedded(names, known, *images([60 if source else 0] * 3, 0), target), own)
    return teaching, np.mean(teaching.labels == truth), np.mean(own.argmax(axis=1) == truth)


@pytest.mark.parametrize("source", [True, False])
def test_the_teacher_beats_a_weak_model(source):
    teaching, accuracy, unadapted = taught([100] * 3, source=source)
    assert teaching.names == 1 and unadapted < 0.7 and accuracy > 0.97


def test_centring_mends_a_camera_on_which_every_image_looks_like_one_class():
    teaching, accuracy, _ = taught([100] * 3, gap=10, offset=30 * AXES[0])
    assert teaching.centring == 1 and accuracy > 0.97


def test_neighbours_mend_names_that_are_often_wrong(monkeypatch):
    monkeypatch.setattr("weather.adapt.teacher.SEVERAL_CLASSES", 6)
    target, truth = images([100] * 3, 1)
    target[::5, :3] = np.roll(target[::5, :3], 1, axis=1) / 4
    assert np.mean(teach(Embedded(NAMES, True, *images([0] * 3, 0), target), np.zeros((300, 3))).labels == truth) > 0.95


def test_the_source_stands_in_for_names_that_mean_nothing():
    teaching, accuracy, _ = taught([100] * 3, NONSENSE, known=False, gap=12)
    assert teaching.names < 0.2 and accuracy > 0.97


def test_without_telling_names_a_target_that_may_lack_classes_keeps_the_model():
    teaching, accuracy, unadapted = taught([240, 30, 30], NONSENSE, known=False, gap=10)
    assert 0 < teaching.centring < 1 and "may lack classes" in teaching.keeps and accuracy == unadapted


def test_without_a_source_unknown_names_count_only_if_the_model_bears_them_out():
    teaching, accuracy, unadapted = taught([100] * 3, NAMES[[1, 2, 0]], source=False, known=False, skill=2)
    assert "class names" in teaching.keeps and accuracy == unadapted
    assert taught([100] * 3, source=False, known=False, skill=2)[1] > 0.97


def test_a_target_of_one_class_keeps_the_model():
    teaching, accuracy, unadapted = taught([200, 0, 0])
    assert teaching.keeps == "the target looks like one class" and accuracy == unadapted


@pytest.mark.parametrize(
    ("scales", "shift"),
    [([1, 4, 4], 0), ([0.2, 4, 4], 0), ([0.2, 4, 4], 2)],
    ids=["mostly named rightly", "half named wrongly", "named rightly only after the vote"],
)
def test_one_class_that_varies_along_the_names_keeps_a_model_that_favours_it(scales, shift):
    target, _ = images([200, 0, 0], 1)
    target[:, :3] = target[:, :3] * scales + [0, shift, 0]
    own = [2, 0, 0] + np.random.default_rng(2).normal(size=(200, 3))
    teaching = teach(Embedded(NAMES, True, *images([60] * 3, 0), target), own)
    assert 0 < teaching.centring < 1 and "may be of one class" in teaching.keeps


@pytest.mark.parametrize("counts", [[240, 30, 30], [150, 150, 0]])
def test_no_balance_is_forced_on_a_skewed_target(counts):
    _, accuracy, unadapted = taught(counts)
    assert unadapted < 0.7 and accuracy > 0.99


def test_a_model_that_is_better_than_the_names_is_kept():
    target, truth = images([100] * 3, 1, gap=10)
    target[::4, :3] = np.roll(target[::4, :3], 1, axis=1)
    target[:, 20:23] *= 2
    teaching = teach(Embedded(NAMES, True, *images([0] * 3, 0), target), np.eye(3)[truth])
    assert "already" in teaching.keeps and np.array_equal(teaching.labels, truth)


def test_the_models_confidence_has_no_weight():
    target, _ = images([100] * 3, 1, gap=5)
    embedded, own = Embedded(NAMES, True, *images([60] * 3, 0), target), target[:, 50:53]
    assert np.array_equal(teach(embedded, own).labels, teach(embedded, 64 * own).labels)


def test_identical_images_keep_the_model():
    assert teach(Embedded(NAMES, True, *images([1] * 3, 0), np.ones((2, 200))), np.zeros((2, 3))).keeps


def test_modularity_of_two_rings():
    neighbours = np.array([[1], [2], [0], [4], [5], [3]])
    assert modularity(np.repeat([0, 1], 3), neighbours) == 0.5
    assert modularity(np.zeros(6, dtype=int), neighbours) == 0


def test_names_are_put_in_words():
    assert "a photo of heavy rain." in prompts("HeavyRain") and prompts("Sand") == prompts("sandstorm")
