import numpy as np
import pytest
from conftest import put, scene
from PIL import Image

from weather.data.layouts import read_listing
from weather.data.regions import find_regions, parse_region_ids
from weather.errors import InputError

SKY_AND_ROAD = Image.fromarray(np.array([[23, 7, 0]], dtype=np.uint8))


@pytest.mark.parametrize(
    ("images", "masks", "source"),
    [
        ("rgb_anon", "gt", ""),
        ("rgb_anon", "gt", "rgb_anon"),
        ("rgb_anon", "gt", "rgb_anon/fog"),
        ("rgb_anon_trainvaltest/rgb_anon", "gt_trainval/gt", ""),
    ],
)
def test_the_masks_of_acdc_are_found_for_the_images_that_have_them(tmp_path, images, masks, source):
    put(tmp_path / images / "fog/train/G1/G1_frame_1_rgb_anon.png", scene(0))
    put(tmp_path / images / "fog/train_ref/G1/G1_frame_1_rgb_ref_anon.png", scene(1))
    put(tmp_path / images / "fog/test/G1/G1_frame_2_rgb_anon.png", scene(2))
    put(tmp_path / masks / "fog/train/G1/G1_frame_1_gt_labelColor.png", scene(3))
    mask = put(tmp_path / masks / "fog/train/G1/G1_frame_1_gt_labelIds.png", SKY_AND_ROAD)
    listing = read_listing(tmp_path / source).labelled()
    regions = find_regions(listing, None)
    [sample] = [sample for sample in listing.samples if sample.path in regions.files]
    assert sample.file.name == "G1_frame_1_rgb_anon.png" and regions.files[sample.path] == mask
    white = {name: np.asarray(image)[0, :, 0].nonzero()[0].tolist() for name, image in regions.masks(sample).items()}
    assert (white["sky"], white["road"], white["other"], white["vehicle"]) == ([0], [1], [2], [])


def test_acdc_without_masks_has_no_regions(tmp_path):
    put(tmp_path / "rgb_anon/fog/train/G1/G1_frame_1_rgb_anon.png", scene(0))
    assert find_regions(read_listing(tmp_path), None) is None


def test_given_masks_lie_at_the_paths_of_their_images(tmp_path):
    put(tmp_path / "data/fog/a.jpg", scene(0))
    mask = put(tmp_path / "masks/fog/a.png", SKY_AND_ROAD)
    listing = read_listing(tmp_path / "data")
    assert find_regions(listing, tmp_path / "masks").files == {"fog/a.jpg": mask}
    with pytest.raises(InputError, match="holds no label image"):
        find_regions(listing, tmp_path / "masks/fog")


def test_region_ids():
    assert parse_region_ids(["sky=10", "vehicle=13,14"]) == {"sky": [10], "vehicle": [13, 14]}
    with pytest.raises(InputError, match="a name and its ids"):
        parse_region_ids(["sky"])
