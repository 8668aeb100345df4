import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from conftest import ROOT, SHARED, collection, needs_real_images, put, scene, write_tree
from PIL import Image, ImageCms, ImageOps

import weather
from weather.data.images import UnreadableImage, as_image, report_unreadable, resized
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


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def write_deep(path, values, chunks=b"", tags=None, deflate=False):
    """16-bit values in the suffix's format. Pillow writes no 16-bit colour."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, channels = np.atleast_3d(values).shape
    if path.suffix == ".png":
        header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
        body = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
        data = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunks + chunk(b"IDAT", body) + chunk(b"IEND", b"")
    elif path.suffix == ".tif":
        body = values.astype("<u2").tobytes()
        body = zlib.compress(body) if deflate else body
        entries = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2 if channels == 3 else 1}
        entries |= {273: 8, 277: channels, 278: height, 279: len(body), **(tags or {})}
        table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in sorted(entries.items()))
        data = b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(entries)) + table + bytes(4)
    else:
        data = f"P{6 if channels == 3 else 5} {width} {height} 65535\n".encode() + values.astype(">u2").tobytes()
    path.write_bytes(data)
    return path


def frame(bits, brightest=255, channels=1):
    """Four rows of a ramp from black, as a camera of that depth stores it; and as it should be read."""
    shown = np.tile(np.linspace(0, brightest, 16).round()[:, None], (4, 1, channels))
    return (shown / 255 * (2**bits - 1)).round(), shown[..., :1]


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize(
    ("suffix", "channels", "deflate"),
    [(suffix, channels, False) for suffix in (".png", ".tif", ".pnm") for channels in (1, 3)] + [(".tif", 3, True)],
)
def test_a_camera_is_read_at_its_own_range_and_its_nights_stay_dark(tmp_path, bits, suffix, channels, deflate):
    shown = {}
    for name, brightest in {"day/sky": 255, "day/fog": 150, "night/road": 40}.items():
        values, expected = frame(bits, brightest, channels)
        shown[write_deep(tmp_path / f"{name}{suffix}", values, deflate=deflate)] = expected
    for file, expected in shown.items():
        assert np.abs(pixels(file) - expected).max() <= 1, file


@pytest.mark.parametrize("channels", [2, 4])
def test_alpha_does_not_hide_a_camera_depth(tmp_path, channels):
    values, shown = frame(12, channels=channels)
    values[..., -1] = 65535
    assert np.abs(pixels(write_deep(tmp_path / "set/a.png", values)) - shown).max() <= 1


def test_a_deep_image_is_turned_once(tmp_path):
    values, shown = frame(12, channels=3)
    assert np.abs(pixels(write_deep(tmp_path / "set/a.tif", values, tags={274: 3})) - shown[:, ::-1]).max() <= 1


def test_a_depth_that_the_file_declares_is_used(tmp_path):
    values, shown = frame(12, 40)
    values[0, 0] = values[0, 1] + 1
    shown[0, 0] = shown[0, 1]
    twelve = chunk(b"sBIT", b"\x0c")
    (tmp_path / "a.pgm").write_bytes(b"P5 16 4 4095\n" + values.astype(">u2").tobytes())
    for file in (
        write_deep(tmp_path / "as-sensed.png", values, twelve),
        write_deep(tmp_path / "a.tif", values, tags={281: 4095}),
        tmp_path / "a.pgm",
    ):
        assert np.abs(pixels(file) - shown).max() <= 1, file
    stretched = write_deep(tmp_path / "stretched.png", frame(12, 15)[0] * 16, twelve)
    assert pixels(stretched).max() == 15


@pytest.mark.parametrize("with_a_brighter_camera", [False, True])
def test_a_depth_that_is_not_evident_is_asked_for(tmp_path, with_a_brighter_camera):
    file = write_deep(tmp_path / "set/a/1.png", frame(12, 200)[0])
    if with_a_brighter_camera:
        write_deep(tmp_path / "set/a/2.png", frame(12)[0])
        write_deep(tmp_path / "set/b/1.png", frame(16)[0])
    with pytest.raises(UnreadableImage, match=r"16-bit.*bit-depth.txt"):
        pixels(file)
    (tmp_path / "set/bit-depth.txt").write_text("12\n")
    assert pixels(file).max() == 200
    (tmp_path / "set/bit-depth.txt").write_text("10")
    with pytest.raises(UnreadableImage, match="more than the 10 bits"):
        pixels(file)


def test_one_value_at_the_top_of_a_range_is_not_a_saturated_sensor(tmp_path):
    write_deep(tmp_path / "day/1.png", frame(16)[0])
    assert pixels(write_deep(tmp_path / "night/1.png", np.array([[0, 900, 4095]]))).max() == 16


def test_odd_exif_data_does_not_stop_an_image(tmp_path):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # XResolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    scene(0).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    assert np.abs(pixels(tmp_path / "a.jpg") - np.asarray(scene(0))).max() < 6
    scene(0).save(tmp_path / "a.png", exif=b"not a TIFF header")
    assert np.array_equal(pixels(tmp_path / "a.png"), scene(0))


def test_avif_is_read_whatever_its_suffix(tmp_path):
    scene(0).save(tmp_path / "a.jpg", "AVIF", quality=100, subsampling="4:4:4", speed=10)
    assert np.abs(pixels(tmp_path / "a.jpg") - np.asarray(scene(0))).mean() < 2
    (tmp_path / "cut.avif").write_bytes((tmp_path / "a.jpg").read_bytes()[:-200])
    with pytest.raises(UnreadableImage):
        pixels(tmp_path / "cut.avif")


def test_an_unsupported_format_is_named(tmp_path):
    (tmp_path / "a.jxl").write_bytes(b"\xff\x0a" + bytes(40))
    (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    scene(0).save(tmp_path / "a.dng", "TIFF")
    for name, kind in {"a.jxl": "JPEG XL", "a.jpg": "HEIC", "a.dng": "camera raw"}.items():
        with pytest.raises(UnreadableImage, match=f"the {kind} format"):
            pixels(tmp_path / name)


def test_skipped_images_are_logged_not_printed(tmp_path, caplog):
    report_unreadable({tmp_path: "empty"}, 2, skip_bad=True)
    assert [record.levelname for record in caplog.records if "Going on without" in record.message] == ["WARNING"]


def test_importing_the_decoder_hides_no_warning():
    code = "import warnings, weather.data.images; assert 'Bomb' not in str(warnings.filters)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_transparency_lies_over_white(tmp_path):
    rgba = np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 128]]], dtype=np.uint8)
    assert pixels(put(tmp_path / "a.png", Image.fromarray(rgba))).tolist() == [[[10, 20, 30], [255] * 3, [127] * 3]]


def test_opaque_rgba_has_the_digest_of_its_rgb_twin(tmp_path):
    put(tmp_path / "data/fog/a.png", scene(0))
    put(tmp_path / "data/fog/b.png", scene(0).convert("RGBA"))
    data = collection(tmp_path / "data", tmp_path / "out")
    assert len(set(data.facts.rgb_digest)) == 1 and len(set(data.file_digests)) == 2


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
    assert len(data) == 6 and list(data.summary().unreadable) == ["fog/cut.jpg", "rain/empty.jpg", "snow/page.png"]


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
