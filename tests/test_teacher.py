import pytest
import torch
from torch.nn import functional as F

from weather.adapt import teacher


def blobs(counts, seed, copies=1):
    """Three classes, each 4 SD out along `copies` of 30 axes."""
    labels = torch.arange(3).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), 30, generator=torch.Generator().manual_seed(seed))
    return noise + 4 * F.pad(torch.eye(3).repeat(1, copies), (0, 30 - 3 * copies))[labels], labels


def test_a_change_of_class_balance_is_no_shift_but_an_offset_is():
    (source, labels), (target, _) = blobs([300] * 3, 0), blobs([800, 200, 0], 1)
    assert teacher.shift(source, labels, target) < teacher.NO_SHIFT
    assert teacher.shift(source, labels, target + 3 * torch.eye(30)[9]) == pytest.approx(3 / 30**0.5, abs=0.03)


def teach_under_an_offset(counts, offset):
    """The teacher, its accuracy, and that of the noisy source model that it is given."""
    (source, labels), (target, truth) = blobs([200] * 3, 0, copies=3), blobs(counts, 1, copies=3)
    logits = target[:, :3] + 2.0 * torch.randn(len(target), 3, generator=torch.Generator().manual_seed(2))
    taught = teacher.teach(source, labels, target + offset * torch.eye(30)[19], target[:, :10], logits)
    return taught, (taught.labels == truth).float().mean(), (logits.argmax(dim=1) == truth).float().mean()


def test_without_a_shift_the_teacher_repeats_the_source_model():
    taught, accuracy, unadapted = teach_under_an_offset([100] * 3, 0)
    assert taught.regime == "none" and accuracy == unadapted


@pytest.mark.parametrize(("offset", "regime"), [(1.5, "moderate"), (9, "large")])
def test_under_a_shift_the_teacher_beats_the_source_model(offset, regime):
    taught, accuracy, unadapted = teach_under_an_offset([100] * 3, offset)
    assert taught.regime == regime and unadapted < 0.85 and accuracy > 0.95


def test_clear_clusters_overrule_a_source_model_that_merges_them():
    (source, labels), (target, truth) = blobs([200] * 3, 0, copies=5), blobs([100] * 3, 1, copies=5)
    logits = target[:, :3] * torch.tensor([1, -1, 0])  # the second class is taken for the third
    found = teacher.teach(source, labels, target + 9 * torch.eye(30)[19], target[:, :10], logits)
    assert found.regime == "severe" and (found.labels == truth).float().mean() > 0.95


@pytest.mark.parametrize("counts", [[240, 30, 30], [150, 150, 0]])
def test_a_large_shift_forces_no_balance_on_a_skewed_target(counts):
    taught, accuracy, unadapted = teach_under_an_offset(counts, 9)
    assert taught.regime == "large" and unadapted < 0.9 and accuracy > 0.95


def test_the_teacher_does_not_depend_on_the_source_models_confidence():
    (source, labels), (target, _) = blobs([200] * 3, 0), blobs([100] * 3, 1)
    problem, logits = (source, labels, target + 2 * torch.eye(30)[9], target[:, :10]), target[:, 3:6]
    assert teacher.teach(*problem, logits).labels.equal(teacher.teach(*problem, 64 * logits).labels)


def test_modularity_of_two_triangles_and_a_bridge():
    edges = torch.tensor([[0, 1, 2, 3, 4, 5, 2], [1, 2, 0, 4, 5, 3, 3]])
    assert teacher.modularity(torch.tensor([0, 0, 0, 1, 1, 1]), edges) == pytest.approx(5 / 14)
    assert teacher.modularity(torch.zeros(6, dtype=torch.long), edges) == 0
