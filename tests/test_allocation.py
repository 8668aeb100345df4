import csv
import itertools

import numpy as np
import pytest
from conftest import SHARED, needs_real_images
from hypothesis import given
from hypothesis import strategies as st

from weather.data import allocation, coverage
from weather.data.allocation import allocate

SHARES = [0.7, 0.15, 0.15]


def test_a_split_covers_every_class_where_it_can():
    chosen = allocate(np.array(list("abbccd")), np.array([1, 1, 0, 0, 2, 2]), np.zeros(6), [0.85, 0.15], seed=0)
    assert chosen[0] == chosen[3] != chosen[1] == chosen[5]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2)), min_size=1, max_size=14), st.integers(0, 9))
def test_coverage_is_as_good_as_exhaustive_search(images, seed):
    groups, labels = np.array(images).T

    def covers(chosen):
        return len(set(zip(labels, chosen, strict=True))) == 3 * len(set(labels))

    chosen = allocate(groups, labels, 0 * labels, [0.7, 0.15, 0.15], seed)
    assert len(set(zip(groups, chosen, strict=True))) == len(set(groups))
    assert set(labels[chosen == 0]) == set(labels)
    assert covers(chosen) == any(covers(np.array(way)[groups]) for way in itertools.product(range(3), repeat=6))


def test_every_class_and_folder_gets_its_share_and_large_groups_reach_every_split():
    rng = np.random.default_rng(0)
    sizes = rng.geometric(0.3, 3000)
    groups = np.repeat(np.arange(3000), sizes)
    labels, folders = rng.integers(7, size=3000)[groups], rng.integers(3, size=3000)[groups]
    chosen = allocate(groups, labels, folders, [0.7, 0.15, 0.15], seed=1)
    for split, share in enumerate([0.7, 0.15, 0.15]):
        cells = labels * 3 + folders
        assert np.abs(np.bincount(cells[chosen == split]) - share * np.bincount(cells)).max() < 1
        assert np.mean(chosen[sizes[groups] > 4] == split) == pytest.approx(share, abs=0.03)


def test_cells_too_small_to_share_do_not_all_favour_one_split():
    images = np.arange(21 * 3 * 9)
    counts = np.bincount(allocate(images // 3, images // 27, images // 9 % 3, [0.7, 0.15, 0.15], seed=0))
    assert abs(counts[1] - counts[2]) <= 3


def test_tangled_groups_are_covered_without_the_exact_solver(monkeypatch):
    monkeypatch.setattr(coverage, "milp", None)  # it would take hours, and could not be interrupted
    labels = np.random.default_rng(0).permutation(np.arange(1200) % 200)
    groups = np.arange(1200) // 4
    chosen = allocate(groups, labels, 0 * labels, SHARES, seed=0)
    assert len(set(zip(groups, chosen, strict=True))) == 300
    assert [len(set(labels[chosen == split])) for split in range(3)] == [200, 200, 200]
    assert np.array_equal(chosen, allocate(groups, labels, 0 * labels, SHARES, seed=0))


def test_moves_serve_the_first_split_and_then_the_last():
    labels = np.array([0, 1, 1, 2, 2, 2])
    chosen = coverage.move_to_cover(np.arange(6), labels, np.array([1, 1, 1, 0, 0, 0]), 3)
    assert [sorted(chosen[labels == label]) for label in range(3)] == [[0], [0, 2], [0, 1, 2]]


def test_a_large_input_is_dealt_in_proportion_with_bounded_work(monkeypatch):
    monkeypatch.setattr(allocation, "STEPS_A_PASS", 1_000)
    monkeypatch.setattr(allocation, "STEPS_IN_ALL", 100_000)
    balance, weighed = allocation._balance, []

    def counting(entries, free, *rest):
        weighed.append(len(free))
        return balance(entries, free, *rest)

    monkeypatch.setattr(allocation, "_balance", counting)
    labels, folders = np.random.default_rng(0).integers(4, size=(2, 50_000))
    chosen = allocate(np.arange(50_000), labels, folders, SHARES, seed=0, tries=8)
    assert weighed == [100]
    cells = labels * 4 + folders
    for split, share in enumerate(SHARES):
        assert np.abs(np.bincount(cells[chosen == split]) - share * np.bincount(cells)).max() < 4


@needs_real_images
@pytest.mark.parametrize("with_references", [False, True])
def test_each_condition_of_acdc_gets_its_shares(with_references):
    with (SHARED / "acdc_sequences.csv").open() as file:
        images = [
            (row["sequence"], row["condition"]) for row in csv.DictReader(file) for _ in range(int(row["frames"]))
        ]
    if with_references:
        images += [(sequence, "normal") for sequence, _ in images]
    groups, labels = np.array(images).T
    chosen = allocate(groups, labels, np.zeros(len(images)), SHARES, seed=0)
    for label in set(labels):
        assert np.bincount(chosen[labels == label]) / np.sum(labels == label) == pytest.approx(SHARES, abs=0.03)
