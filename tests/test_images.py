import io
import struct
import zlib

import numpy as np
import pytest
from conftest import SHARED, collection, needs_real_images, put, scene, write_tree
from PIL import Image, ImageCms, ImageOps

import weather
from weather.data.images import as_image, resized
from weather.data.listing import find_images
from weather.errors import InputError


def pixels(path):
    return np.asarray(weather.read_image(path)).astype(int)


def test_exif_orientation_is_applied_once(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    scene(0).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    assert np.abs(pixels(tmp_path / "a.jpg") - np.asarray(scene(0))).max() < 6
    with Image.open(tmp_path / "a.jpg") as opened:
        assert as_image(opened).size == as_image(weather.read_image(tmp_path / "a.jpg")).size == (48, 36)


def test_sixteen_bits_are_scaled_not_clipped(tmp_path):
    path = put(tmp_path / "a.png", Image.fromarray(np.array([[0, 257 * 100, 65535]], dtype=np.uint16)))
    assert pixels(path)[0, :, 0].tolist() == [0, 100, 255]


def test_transparency_lies_over_white(tmp_path):
    rgba = np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 128]]], dtype=np.uint8)
    assert pixels(put(tmp_path / "a.png", Image.fromarray(rgba))).tolist() == [[[10, 20, 30], [255] * 3, [127] * 3]]


def test_opaque_rgba_has_the_digest_of_its_rgb_twin(tmp_path):
    put(tmp_path / "data/fog/a.png", scene(0))
    put(tmp_path / "data/fog/b.png", scene(0).convert("RGBA"))
    facts = collection(tmp_path / "data", tmp_path / "out").facts
    assert len(set(facts["rgb_digest"])) == 1 and len(set(facts["file_digest"])) == 2


def test_padding_keeps_the_aspect_ratio():
    padded = np.asarray(resized(Image.new("RGB", (200, 100), "white"), 8, "pad"))
    assert padded[:, 0, 0].tolist() == [0, 0, 255, 255, 255, 255, 0, 0]


def test_every_unreadable_file_is_listed_at_once(tmp_path):
    root, whole = write_tree(tmp_path / "data", each=2), io.BytesIO()
    scene(1, size=(300, 300)).save(whole, "JPEG")
    (root / "fog/cut.jpg").write_bytes(whole.getvalue()[: whole.tell() // 2])
    (root / "rain/empty.jpg").touch()
    (root / "snow/page.png").write_text("<html>")
    with pytest.raises(InputError, match=r"(?s)3 of 9.*cut.jpg.*truncated.*empty.jpg.*is empty.*page.png.*--skip-bad"):
        collection(root, tmp_path / "out")
    data = collection(root, tmp_path / "out", skip_bad=True)
    assert len(data) == 6 and list(data.summary()["unreadable"]) == ["fog/cut.jpg", "rain/empty.jpg", "snow/page.png"]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    data = bytearray(put(tmp_path / "a.png", scene(0)).read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match="limit of 80 megapixels"):
        weather.read_image(tmp_path / "a.png")


def test_arrays_must_be_bytes():
    with pytest.raises(InputError, match="uint8"):
        as_image(np.zeros((8, 8, 3)))


@needs_real_images
def test_odd_files_decode_as_a_colour_managed_viewer_shows_them():
    names, passed_over = find_images(SHARED / "odd")
    assert (len(names), passed_over[".txt files"]) == (29, 2)
    for name in names:
        with Image.open(SHARED / "odd" / name) as opened:
            shown = ImageOps.exif_transpose(opened)
            if profile := opened.info.get("icc_profile"):
                shown = ImageCms.profileToProfile(
                    shown, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
                )
            shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
        assert np.abs(pixels(SHARED / "odd" / name)[::4] - np.asarray(shown)[::4, :, :3]).max() <= 1, name
