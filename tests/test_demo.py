import pickle
import re
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from scipy.fft import dctn

from weather.demo import Frame, collection, domains, render


def picture(frame: Frame, width: int = 192, height: int = 108) -> np.ndarray:
    return np.asarray(render(frame, width, height)[0], float)


def hash_bits(frame: Frame) -> np.ndarray:
    square = render(frame, 192, 108)[0].resize((224, 224), Image.Resampling.BILINEAR)
    thumbnail = square.convert("L").resize((32, 32), Image.Resampling.BILINEAR)
    coefficients = dctn(np.asarray(thumbnail, float), norm="ortho")[:8, :8]
    return coefficients > np.median(coefficients) + 1e-7


def distance(a: np.ndarray, b: np.ndarray) -> int:
    return int((a != b).sum())


@pytest.mark.parametrize("frames", [69, 100, 1400, 34_420])
def test_collection_is_spread_evenly_over_the_layout(frames: int) -> None:
    planned = collection(frames)
    assert len({frame.path for frame in planned}) == len(planned) == frames
    assert all(re.fullmatch(rf"{frame.cars}_cars/[A-Za-z]+/\d+\.png", frame.path) for frame in planned)
    counts = Counter(tuple(frame.path.split("/")[:2]) for frame in planned)
    assert len(counts) == 69
    assert max(counts.values()) - min(counts.values()) <= 1
    assert {"MidRainyNoon", "MidRainSunset", "MidRainyNight", "Default", "DustStorm"} < {name for _, name in counts}


def test_too_few_frames_are_refused() -> None:
    with pytest.raises(ValueError, match="at least 69 frames"):
        collection(68)


def test_domains_have_the_same_classes_and_no_place_in_common() -> None:
    planned = domains(50)
    names = ("Clear", "Fog", "Rain", "Sand", "Snow")
    folders = Counter(frame.path.rpartition("/")[0] for frame in planned)
    assert folders == {f"{domain}/{name}": 10 for domain in ("source", "target") for name in names}
    assert len({frame.place for frame in planned}) == 100


def test_the_seed_alone_decides_the_picture() -> None:
    frame = collection(69)[17]
    assert np.array_equal(picture(frame), picture(pickle.loads(pickle.dumps(frame))))
    assert not np.array_equal(picture(frame), picture(collection(69, seed=1)[17]))


def test_every_preset_renders_with_a_cityscapes_mask() -> None:
    seen = set()
    for frame in collection(69) + domains(5):
        image, mask = render(frame, 96, 54)
        assert (image.mode, image.size, mask.mode, mask.size) == ("RGB", (96, 54), "L", (96, 54))
        labels = set(np.unique(mask).tolist())
        assert {7, 23} <= labels
        assert frame.cars or frame.dashcam or 26 not in labels
        seen |= labels
    assert seen == {7, 8, 11, 17, 21, 22, 23, 26}


@pytest.mark.parametrize("size", [(112, 112), (640, 360)])
def test_every_size_shows_the_same_scene(size: tuple[int, int]) -> None:
    for frame in collection(69)[:23:7]:
        first, second = (render(frame, *each)[0].resize((32, 18), Image.Resampling.BOX) for each in (size, (192, 108)))
        assert np.abs(np.asarray(first, float) - np.asarray(second)).mean() < 4


def test_weather_changes_the_part_of_the_scene_that_it_should() -> None:
    clear = collection(69)[0]
    dry, mask = picture(clear), np.asarray(render(clear, 192, 108)[1])
    change = np.abs(picture(replace(clear, weather="Wet")) - dry).mean(axis=2)
    assert change[mask == 7].mean() > 10
    assert np.median(change[mask == 23]) == 0


def test_clips_are_near_duplicates_and_different_places_are_not() -> None:
    planned = collection(69 * 3)[: 23 * 3]
    clips = [[hash_bits(frame) for frame in planned[start : start + 2]] for start in range(0, len(planned), 3)]
    assert np.mean([distance(*clip) <= 4 for clip in clips]) > 0.8
    assert min(distance(a[0], b[0]) for a, b in combinations(clips, 2)) > 4


def test_some_clips_revisit_a_place_from_the_holdout_folder() -> None:
    starts = [frame for frame in collection(1400) if frame.step == 0]
    held_out = {frame.place: frame for frame in starts if frame.cars == 2}
    pairs = [(frame, held_out[frame.place]) for frame in starts if frame.cars < 2 and frame.place in held_out]
    assert {frame.cars for frame, _ in pairs} == {0, 1}
    assert all(a.path.split("/")[1] == b.path.split("/")[1] for a, b in pairs)
    assert np.mean([distance(hash_bits(a), hash_bits(b)) <= 4 for a, b in pairs]) > 0.6
