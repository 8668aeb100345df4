"""The copy finder, on generated scenes whose relations are known."""

import hashlib
from datetime import datetime, timedelta

import numpy as np
import pytest
from conftest import scene
from PIL import Image, ImageDraw, ImageFont, ImageOps

from benchmarks.edits import EDITS, edited, fixed_camera, pan, shapes
from weather.data.copies import candidates
from weather.data.copies.alignment import as_copy
from weather.data.copies.drives import cuts, find_drives
from weather.data.copies.links import Images
from weather.data.copies.names import numbered, stem
from weather.data.copies.sketch import sketch
from weather.data.groups import strict_grouping
from weather.data.hashing import phash
from weather.data.images import resized, thumbnail


def described(pictures, paths=None, labels=None, known=None):
    thumbnails = np.stack([thumbnail(picture) for picture in pictures])
    return Images(
        paths=paths or ["photo.png"] * len(pictures),
        labels=labels or [""] * len(pictures),
        known=known or [""] * len(pictures),
        digests=[hashlib.sha256(picture.tobytes()).digest() for picture in pictures],
        hashes=phash(thumbnails),
        mirrored_hashes=phash(thumbnails[:, :, ::-1]),
        sketches=np.stack([sketch(picture) for picture in pictures]),
    )


def grouped(pictures, paths=None, labels=None, known=None):
    return strict_grouping(described(pictures, paths, labels, known))


def reasons(grouping):
    return {(first, second): reason for first, second, reason, _ in grouping.links.tolist()}


def drives_in(pictures, paths, labels=None):
    images = described(pictures, paths, labels)
    return find_drives(images.sketches, images.paths, images.labels)


def counted(count, pattern="frame_{}.png"):
    return [pattern.format(k) for k in range(count)]


def dated(days, each):
    start = datetime(2020, 2, 27, 8, 45)
    times = [start + timedelta(days=day, minutes=3 * k) for day in range(days) for k in range(each)]
    return [f"{time:%Y-%m-%d-%H-%M}_{900 - k}m.jpg" for k, time in enumerate(times)]


@pytest.mark.parametrize("edit", EDITS)
def test_each_edit_is_linked_to_its_original_and_to_nothing_else(edit):
    rng = np.random.default_rng(0)
    originals = [shapes(seed, (320, 200)) for seed in range(6)]
    copies = [edited(image, EDITS[edit], rng) for image in originals]
    assert grouped(originals + copies).groups.tolist() == [*range(6), *range(6)]


def test_a_link_names_its_edit():
    photo = shapes(0)
    edits = {
        "mirrored": ImageOps.flip(photo),
        "turned": photo.transpose(Image.Transpose.ROTATE_90),
        "cropped": photo.crop((20, 10, 150, 110)),
        "retouched": ImageOps.pad(photo.point(lambda level: level // 2), (160, 400), color="white"),
    }
    edits["retouched"] = edits["retouched"].crop((0, 90, 160, 310))
    assert [as_copy(sketch(photo), sketch(copy)).edit for copy in edits.values()] == list(edits)


def test_a_faint_scene_is_found_under_a_bold_caption():
    faint = [shapes(seed, (320, 200)).point(lambda level: 150 + level // 20) for seed in range(4)]
    captioned = [EDITS["caption"](image, np.random.default_rng(1)).crop((30, 20, 320, 200)) for image in faint]
    assert grouped(faint + captioned).groups.tolist() == [*range(4), *range(4)]


@pytest.mark.parametrize("rows", [30, 58])
def test_one_dashboard_does_not_link_different_scenes(rows):
    pictures = [shapes(seed) for seed in range(8)]
    for picture in pictures:
        picture.paste(shapes(99).crop((0, 0, 160, rows)), (0, 120 - rows))
    assert not reasons(grouped(pictures))


def test_one_timestamp_does_not_link_blank_frames():
    frames = [Image.new("L", (160, 120), level) for level in (20, 60)]
    for frame in frames:
        ImageDraw.Draw(frame).text((4, 4), "CAM 4 08:15:27", fill=255, font=ImageFont.load_default(20))
    assert as_copy(*map(sketch, frames)) is None


def test_flat_frames_are_linked_only_when_identical():
    frames = [Image.new("RGB", (40, 30), (level,) * 3) for level in (40, 90, 200, 90)]
    assert reasons(grouped(frames)) == {(1, 3): "identical"}


def test_tiny_smooth_pictures_stay_apart():
    pictures = [scene(seed, seed) for seed in range(60)] + [scene(0, size=(1, 1)), scene(1, size=(300, 1))]
    assert not reasons(grouped(pictures, counted(len(pictures))))
    assert grouped(pictures[:1]).groups.tolist() == [0]


def test_pictures_of_a_few_blobs_or_squares_do_not_agree_by_chance():
    def squares(seed):
        levels = np.random.default_rng(seed).integers(0, 256, (4, 4), dtype=np.uint8)
        return Image.fromarray(levels).resize((64, 64), Image.Resampling.NEAREST)

    for pair in [(scene(3), ImageOps.mirror(scene(7))), (squares(8), squares(32)), (squares(8), squares(59))]:
        assert as_copy(*(sketch(resized(picture, 224)) for picture in pair)) is None


def test_the_papers_hash_still_links_and_says_which_way_round():
    images = described([shapes(seed) for seed in range(5)])
    images.hashes[1] = images.hashes[0] ^ np.uint64(0b1111)
    images.hashes[2] = images.hashes[1] ^ np.uint64(0b1111 << 8)
    images.hashes[3] = images.mirrored_hashes[0]
    images.hashes[4] = images.hashes[0] ^ np.uint64(0b11111 << 20)
    assert reasons(strict_grouping(images)) == {(0, 1): "near", (1, 2): "near", (0, 3): "mirrored"}


def test_roboflow_names_declare_copies_within_a_class():
    paths = ["train/a_jpg.rf.01.jpg", "test/a_jpg.rf.02.jpg", "train/b_jpg.rf.03.jpg", "train/a_jpg.rf.04.jpg"]
    grouping = grouped([shapes(seed) for seed in range(4)], paths, ["fog", "fog", "fog", "rain"])
    assert reasons(grouping) == {(0, 1): "named"}


def test_candidates_stay_few_in_a_crowd_of_equal_keypoints():
    sketches = np.stack([sketch(shapes(0))] * 200)
    pairs = candidates.candidate_pairs(sketches, np.arange(200))
    assert 0 < len(pairs) <= 200 * candidates.CANDIDATES


def test_candidates_are_found_through_deep_trees(monkeypatch):
    monkeypatch.setattr(candidates, "LEAF", 32)
    originals = [shapes(seed) for seed in range(30)]
    sketches = np.stack([sketch(image) for image in originals + [image.rotate(8) for image in originals]])
    pairs = candidates.candidate_pairs(sketches, np.arange(60)).tolist()
    assert all([k, k + 30] in pairs for k in range(30))


def test_a_drive_is_cut_into_contiguous_blocks_with_gaps_between():
    grouping = grouped(pan(100), counted(100))
    starts = np.flatnonzero(np.diff(grouping.groups)) + 1
    assert len(set(grouping.groups)) == len(starts) + 1
    assert 5 <= len(starts) <= 14
    block = grouping.groups == grouping.groups[starts[2]]
    dropped = np.flatnonzero(grouping.linked_to(block, with_gaps=True) & ~block)
    # Frames 8 apart still overlap by 40%, and those 14 apart not at all.
    assert {*range(starts[2] - 5, starts[2]), *range(starts[3], starts[3] + 5)} <= set(dropped)
    assert starts[2] - 14 < dropped.min() and dropped.max() < starts[3] + 14


def test_a_gap_lasts_as_long_as_the_frames_are_copies():
    grouping = grouped(pan(80, step=3), counted(80))
    cut = np.flatnonzero(np.diff(grouping.groups))[0] + 1
    assert grouping.linked_to(np.arange(80) < cut, with_gaps=True)[cut : cut + 20].all()


def test_numbered_photos_are_no_drive():
    assert not drives_in([shapes(seed, (64, 48)) for seed in range(60)], counted(60))


def test_photos_numbered_class_by_class_are_no_drive():
    pictures = [scene(k).point(lambda level, k=k: level // 5 + 40 * (k // 6)) for k in range(36)]
    assert not drives_in(pictures, counted(36), [str(k // 6) for k in range(36)])


@pytest.mark.parametrize(
    "path",
    [
        lambda k: f"{'fog' if k % 3 else 'clear'}/cam_{k}.png",
        lambda k: f"{'train' if k % 3 else 'test'}/{'north' if k < 24 else 'south'}/{k % 24}.png",
        lambda k: f"{'train' if k < 24 else 'test'}/{k % 24}.png",
        lambda k: f"GOPR035{k // 24}_frame_{k % 24 * 30:06}_v2.png",
        lambda k: f"f{k}_jpg.rf.{hashlib.sha256(bytes([k])).hexdigest()}.jpg",
    ],
)
def test_the_order_is_read_across_folders_or_within_them(path):
    drives = drives_in(pan(48), [path(k) for k in range(48)])
    in_order = [frame for drive in sorted(drives, key=lambda drive: drive.frames) for [frame] in drive.frames]
    assert in_order == list(range(48))


def test_photos_in_a_folder_beside_a_drive_are_no_part_of_it():
    photos = [shapes(seed, (64, 48)) for seed in range(20)]
    for paths in (counted(60, "set1/{}.png") + counted(20, "set2/{}.png"), counted(60, "a/{}.png") + ["b/7.png"]):
        [drive] = drives_in((pan(60) + photos)[: len(paths)], paths)
        assert drive.frames == [[k] for k in range(60)]


def test_neighbours_end_at_a_new_video_a_pause_and_a_new_scene():
    dark = [frame.point(lambda level: level // 3) for frame in pan(20, seed=1)]
    paths = counted(20, "v1_{}.png") + [f"v2_{k}.png" for k in (*range(14), *range(90, 116))]
    drives = drives_in(pan(40) + dark, paths)
    pairs = {pair for drive in drives for pair in drive.neighbours()}
    assert {(k, k + 1) for k in range(59)} - pairs == {(19, 20), (33, 34), (39, 40)}


def test_times_run_on_over_the_hour_and_the_month():
    [sequence] = numbered(dated(4, 10), range(40), stem)
    assert sequence.dated and set(sequence.tracks) == {0}
    assert np.flatnonzero(np.diff(sequence.times) != 1).tolist() == [9, 19, 29]


def test_two_days_of_a_fixed_camera_are_not_copies():
    grouping = grouped(fixed_camera(60, drift=0), dated(6, 10))
    assert set(reasons(grouping).values()) == {"neighbour"}
    assert all(first // 10 == second // 10 for first, second in reasons(grouping))
    assert grouping.groups.tolist() == [k // 10 * 10 for k in range(60)]
    day = np.arange(60) // 10 == 2
    assert np.flatnonzero(grouping.linked_to(day, with_gaps=True)).tolist() == list(range(19, 31))


def test_a_fixed_camera_without_an_order_is_one_group():
    assert set(grouped(fixed_camera(40, drift=0), counted(40)).groups) == {0}


def test_a_fixed_camera_still_has_copies():
    frames = fixed_camera(40, drift=2)
    resaved = [edited(frame, lambda image, rng: image, None) for frame in frames]
    grouping = grouped(frames + resaved, counted(40, "a/{}.png") + counted(40, "b/{}.jpg"))
    assert grouping.linked_to(np.arange(80) < 40)[40:].sum() >= 20


def test_copies_follow_their_frames_and_chain_no_blocks():
    frames = pan(60, step=40)
    groups = grouped(frames + [frame.rotate(5) for frame in frames[::3]], counted(60) + ["copy.png"] * 20).groups
    assert all(groups[60 + k] in groups[max(0, 3 * k - 2) : 3 * k + 3] for k in range(20))
    assert len(set(groups)) >= 4


def test_a_known_group_is_never_cut_or_joined():
    groups = grouped(pan(60), counted(60), known=["a"] * 33 + ["b"] * 27).groups
    assert groups.tolist() == [0] * 33 + [33] * 27


def test_a_short_drive_among_much_else_and_a_burst_stay_whole():
    [drive] = drives_in(pan(100), counted(100))
    assert not cuts(drive, 2000) and cuts(drive, 1900)
    numbers = np.cumsum([1 if 30 < k < 70 else 30 for k in range(100)])
    [drive] = drives_in(pan(100), [f"{number}.png" for number in numbers])
    assert all(cut <= 31 or cut >= 69 for cut in cuts(drive, 100))
