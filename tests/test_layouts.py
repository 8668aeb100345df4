import json
import os

import pytest

from weather.data.images import UnreadableImage, read_image
from weather.data.labels import canonical, involves_time, label_parts
from weather.data.layouts import read_listing
from weather.data.listing import VIDEOS, find_images
from weather.errors import InputError

# For each layout: every file, and the (label, folder, group, split) of those that are labelled images.
LAYOUTS = {
    "classes, with clutter": {
        "fog/IMG.JPG": ("fog",),
        "pluie légère/a b.png": ("pluie légère",),
        "fog/._a.jpg": None,
        "__MACOSX/fog/a.jpg": None,
        ".ipynb_checkpoints/a.jpg": None,
        "fog/.ipynb_checkpoints/a.jpg": None,
        "cover.jpg": None,
    },
    "folders": {"a/x/1.jpg": ("x", "a"), "a/y/1.jpg": ("y", "a"), "b/x/1.jpg": ("x", "b")},
    "one folder a class": {"town1/fog/1.jpg": ("fog", "town1"), "town2/rain/1.jpg": ("rain", "town2")},
    "clips": {f"{c}/{i}/1.jpg": (c, "", f"{c}/{i}") for c in ("fog", "rain") for i in "abc"},
    "images below the class": {"x/images/1.jpg": ("x",), "y/images/1.jpg": ("y",)},
    "uneven depth": {"fog/1.jpg": ("fog",), "fog/more/2.jpg": ("fog",), "rain/1.jpg": ("rain",)},
    "splits": {"Train/x/1.jpg": ("x", "", "", "train"), "valid/y/1.jpg": ("y", "", "", "val"), "test/1.jpg": None},
    "cameras below the class": {f"{c}/{cam}/1.jpg": (c,) for c in ("dry", "wet") for cam in ("cam1", "cam2")},
    "degrees of a condition": {f"{c}/{x}/1.jpg": (c,) for c in ("heavy_rain", "LightFog") for x in "ab"},
    "numbered classes": {f"{town}/{c}/1.jpg": (c, town) for town in ("town1", "town2") for c in "01"},
    "one time of day": {"fog/day/1.jpg": ("fog",), "rain/day/1.jpg": ("rain",)},
    "names that are no splits": {f"{name}/1.jpg": (name,) for name in ("train_station", "test_track", "dev")},
    "Intel's scenes": {
        "seg_train/seg_train/x/1.jpg": ("x", "", "", "train"),
        "seg_test/seg_test/x/1.jpg": ("x", "", "", "test"),
        "seg_pred/seg_pred/1.jpg": None,
    },
    "our own output": {
        "fog/a-0123ab.png": ("fog",),
        "rain/1.png": ("rain",),
        "rain/1.npz": None,
        "runs/explain/a-0123ab.png": None,
        "runs/explain/a-0123ab.npz": None,
        "runs/demo/synthetic.json": None,
        "runs/demo/images/0_cars/WetNoon/1.png": None,
    },
    "DAWN": {
        "Fog/Fog/foggy-001.jpg": ("Fog",),
        "Fog/Fog/Fog_PASCAL_VOC/foggy-001.xml": None,
        "Fog/Fog_YOLO_darknet/foggy-001.txt": None,
        "Rain/rain_storm-001.jpg": ("Rain",),
    },
    "WEAPD": {"dataset/rain/1.jpg": ("rain",), "dataset/rainbow/1.jpg": ("rainbow",), "dataset/a.jpg": None},
    "WSPFI and WEDGE": {"sunny/1.jpg": ("sunny",), "snowing/1.jpg": ("snowing",), "dusty/1.jpg": ("dusty",)},
    "Kaggle": {"dataset/shine/1.jpg": ("shine",), "dataset/foggy/1.jpg": ("foggy",), "dataset/alien_test/1.jpg": None},
    "one class": {"data/foggy/haze1.jpg": ("foggy",), "data/foggy/mist1.jpg": ("foggy",)},
    "MWD": {"dataset2/cloudy1.jpg": ("cloudy",), "dataset2/sunrise12.jpg": ("sunrise",)},
    "ACDC": {
        "rgb_anon/fog/train/GOPR1/GOPR1_frame_1_rgb_anon.png": ("fog", "", "GOPR1"),
        "rgb_anon/fog/train_ref/GOPR1/GOPR1_frame_1_rgb_ref_anon.png": ("normal", "", "GOPR1"),
        "gt/fog/train/GOPR1/GOPR1_frame_1_gt_labelIds.png": None,
    },
    "CARLA": {
        "Town04/0_cars/WetCloudyNoon/1.png": ("WetCloudyNoon", "0_cars"),
        "MidRainyNight/2_cars/rgb/1.png": ("MidRainNight", "2_cars"),
        "Default/1_cars/MidRainNight_7.png": ("MidRainNight", "1_cars"),
        "1_cars/DustStorm/1.png": ("DustStorm", "1_cars", "", "supplementary"),
    },
    "not CARLA": {"WetNoon/1.png": ("WetNoon",), "HeavyWetNoon/1.png": ("HeavyWetNoon",)},
}


def touch(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def read(source):
    return {s.path: (s.label, s.folder, s.group, s.split) for s in read_listing(source).labelled().samples}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tmp_path, layout):
    touch(tmp_path, LAYOUTS[layout])
    assert read(tmp_path) == {path: (*known, "", "", "")[:4] for path, known in LAYOUTS[layout].items() if known}


def test_bdd100k(tmp_path):
    touch(
        tmp_path, ["images/100k/train/a.jpg", "images/100k/val/b.jpg", "images/100k/val/c.jpg", "images/10k/val/b.jpg"]
    )
    frames = {"a.jpg": ("partly cloudy", "dawn/dusk"), "b.jpg": ("rainy", "night"), "c.jpg": ("undefined", "night")}
    listed = [{"name": name, "attributes": {"weather": w, "timeofday": t}} for name, (w, t) in frames.items()]
    (tmp_path / "labels.json").write_text(json.dumps(listed))
    assert list(read(tmp_path).values()) == [
        ("partly cloudy_dawn/dusk", "", "", "train"),
        ("rainy_night", "", "", "val"),
    ]
    assert "images with no class 1" in read_listing(tmp_path).labelled().describe()


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["notes.txt"], "No images.*1 .txt files"),
        (["IMG1.jpg", "DSC2.jpg"], "one folder of images"),
        (["a/b/1.jpg", "c/d/1.jpg"], "no level is evidently the class"),
        (["a/Fog/1.jpg", "b/fog/1.jpg"], "'Fog' and 'fog'"),
        (["fog/day/1.jpg", "fog/night/1.jpg", "rain/day/1.jpg"], r"Which is it: \(fog, rain\) or \(day, night\)"),
        (["good/left/1.jpg", "good/right/1.jpg", "bad/left/1.jpg"], "Which is it"),
        (["good/k1/1.jpg", "good/k2/1.jpg", "bad/k1/1.jpg"], "Which is it"),
        (["train/x/1.jpg", "extra/x/1.jpg"], "extra lies beside train/"),
        (["train/fog/1.jpg", "snow/1.jpg"], "snow lies beside train/"),
        (["train/x/1.jpg", "test/x/1.jpg", "holdout/x/1.jpg"], "holdout lies beside train/"),
        (["train/WetNoon/1.jpg", "extra/WetNoon/1.jpg"], "extra lies beside train/"),
        (["x/1.jpg", "y/1.jpg", "more/x/1.jpg"], "more/ lies among the classes"),
        (["fog/1.jpg", "rain/1.jpg", "more/snow/1.jpg"], "more or snow"),
        (["images/100k/val/a.jpg"], "no JSON file"),
        (["fog/1.jpg", os.fsdecode(b"enneig\xe9/1.jpg")], r"label 'enneig\\xe9'.*not UTF-8"),
        (["a/fog/1.jpg", os.fsdecode(b"\xe9/fog/1.jpg")], r"folder '\\xe9'.*not UTF-8"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, paths, message):
    touch(tmp_path, paths)
    if paths != ["notes.txt"]:  # what needs no labels still gets every image
        listing = read_listing(tmp_path)
        assert sorted(sample.path for sample in listing.samples) == sorted(paths)
        assert listing.describe().encode()
    with pytest.raises(InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "train", "dev": "val"},
        {"train": "train", "eval": "test"},
        {"train": "train", "eval": "val", "hold-out": "test"},
        {"train_images": "train", "Val2017": "val", "test_set": "test"},
        {"TrainingData": "train", "holdout": "test"},
        {"roads_train": "train", "roads_test": "test"},
    ],
)
@pytest.mark.parametrize("pattern", ["data/{split}/{label}/1.jpg", "{label}/{split}/1.jpg"])
def test_split_folders_are_read_under_their_usual_names(tmp_path, splits, pattern):
    expected = {pattern.format(split=name, label=c): (c, "", "", splits[name]) for name in splits for c in "xy"}
    touch(tmp_path, expected)
    assert read(tmp_path) == expected


def test_the_demo_is_read_when_it_is_asked_for(tmp_path):
    touch(tmp_path, ["synthetic.json", "fog/1.png"])
    assert find_images(tmp_path)[0] == ["fog/1.png"]


def bdd_frame(name, weather):
    return {"name": name, "attributes": {"weather": weather, "timeofday": "night"}}


def test_bdd100k_as_it_unpacks(tmp_path):
    images = "bdd100k/bdd100k/images/100k"
    touch(tmp_path, [f"{images}/train/testA/a.jpg", f"{images}/val/b.jpg", "release/labels/train.json"])
    (tmp_path / "release/labels/train.json").write_text(json.dumps([bdd_frame("a.jpg", "foggy"), 7, {"name": "b"}]))
    (tmp_path / "release/b.json").write_text(json.dumps(bdd_frame("b", "snowy") | {"frames": [{"objects": []}]}))
    assert list(read(tmp_path).values()) == [("foggy_night", "", "", "train"), ("snowy_night", "", "", "val")]

    for text, message in [(json.dumps([bdd_frame("b.jpg", "clear")]), "one release"), ("{", "as JSON")]:
        (tmp_path / "other.json").write_text(text)
        listing = read_listing(tmp_path)
        assert len(listing.samples) == 2
        with pytest.raises(InputError, match=message):
            listing.labelled()


def test_a_roboflow_export(tmp_path):
    touch(tmp_path, ["train/a.jpg", "train/b.jpg", "train/c.jpg", "valid/a.jpg"])
    header = "filename, Fog, Unlabeled, light rain\n"
    (tmp_path / "train/_classes.csv").write_text(f"{header}a.jpg, 1, 0, 0\nb.jpg, 0, 0, 1\nc.jpg, 0, 1, 0\n")
    (tmp_path / "valid/_classes.csv").write_text("filename,light rain,Fog\na.jpg,1,0\n")
    assert read(tmp_path) == {
        "train/a.jpg": ("Fog", "", "", "train"),
        "train/b.jpg": ("light rain", "", "", "train"),
        "valid/a.jpg": ("light rain", "", "", "val"),
    }
    assert read(tmp_path / "valid/_classes.csv") == {"a.jpg": ("light rain", "", "", "")}


@pytest.mark.parametrize(
    ("row", "message"),
    [("a.jpg,1,1", "line 2.*fog and rain"), ("a.jpg,1", "rain is ''"), ("a.jpg,1,0\na.jpg,0,1", "listed again")],
)
def test_a_roboflow_row_must_name_one_class(tmp_path, row, message):
    touch(tmp_path, ["train/a.jpg"])
    (tmp_path / "train/_classes.csv").write_text(f"filename,fog,rain\n{row}\n")
    listing = read_listing(tmp_path)
    assert len(listing.samples) == 1
    with pytest.raises(InputError, match=message):
        listing.labelled()


def test_the_class_order_is_that_of_the_folders_on_disk(tmp_path):
    touch(tmp_path, [f"carla/{name}/1.png" for name in ("MidRainyNight", "MidRainSunset", "Default")])
    assert read_listing(tmp_path / "carla").labelled().class_order() == ["Default", "MidRainSunset", "MidRainNight"]
    touch(tmp_path, [f"flat/{name}_1.png" for name in ("MidRainyNight", "MidRainSunset", "Default")])
    assert read_listing(tmp_path / "flat").class_order() == ["MidRainNight", "MidRainSunset"]
    (tmp_path / "a.csv").write_text("path,label\n1.png,rain\n2.png,fog\n3.png,\n")
    assert read_listing(tmp_path / "a.csv").class_order() == ["fog", "rain"]


def test_what_cannot_be_followed_is_listed_and_is_no_class(tmp_path, monkeypatch):
    touch(tmp_path, ["fog/1.jpg", "rain/1.jpg", "locked/1.jpg"])
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "fog/gone").symlink_to("nowhere")
    scandir = os.scandir

    def refuse_one(folder):  # a file mode would not stop root
        if folder.name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse_one)
        listing = read_listing(tmp_path).labelled()
        assert find_images(tmp_path)[0] == ["fog/1.jpg", "fog/gone", "locked", "loop", "rain/1.jpg"]
    assert listing.class_order() == ["fog", "rain"]
    assert [sample.path for sample in listing.samples if sample.blocked] == ["fog/gone", "locked", "loop"]
    for path, cause in {"loop": "back to itself", "fog/gone": "broken link to nowhere"}.items():
        with pytest.raises(UnreadableImage, match=cause):
            read_image(tmp_path / path)


def test_unsupported_images_are_listed_and_videos_are_counted_apart(tmp_path):
    touch(tmp_path, ["a.HEIC", "b.avif", "c.mp4", "d.MOV", "e.txt"])
    assert find_images(tmp_path) == (["a.HEIC", "b.avif"], {VIDEOS: 2, ".txt files": 1})


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, ["elsewhere/1.jpg", "data/fog/1.jpg"])
    (tmp_path / "data/rain").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/fog/up").symlink_to(tmp_path / "data")
    assert list(read(tmp_path / "data")) == ["fog/1.jpg", "rain/1.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.jpg,fog\né 2.jpg,=rain\n",
        "\ufeffPath;LABEL\r\na\\1.jpg;fog\r\né 2.jpg;=rain\r\n",
        'My images, 2026\n\nlabel\tpath\tnote\n\t\t\nfog \t./a/1.jpg\n\n\'=rain\t"é 2.jpg"\tx',
        "sep=,\npath , label,,\na/1.jpg, fog,,\npath,label,,\na/1.jpg,fog\né 2.jpg,=rain\n,,,\n",
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read(tmp_path / "a.csv") == {"a/1.jpg": ("fog", "", "", ""), "é 2.jpg": ("=rain", "", "", "")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,class\na.jpg,fog", "header row that names path"),
        (b"path,class\na.jpg,fog", "no label column"),
        (b"path,label\n", "no rows"),
        (b"path,label,Label\na.jpg,x,y", "'label' appears twice"),
        (b"path,label\na,b.jpg,fog", "line 2: more cells"),
        (b'path,label\na.jpg,"fog\nb.jpg,rain\n', "line"),
        (b"path,label\na.jpg,fog\na.jpg,rain", "line 3: a.jpg is listed again"),
        (b"path,label,split\na.jpg,fog,train\nb.jpg,fog,", "line 3: split is ''"),
        ("path,label\né.jpg,fog".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_an_ambiguous_csv_gets_a_message(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv")


def test_accents_make_one_label_however_they_are_composed(tmp_path):
    (tmp_path / "a.csv").write_text("path,label\n1.png,gel\u00e9\n2.png,gele\u0301\n", "utf-8")
    assert read_listing(tmp_path / "a.csv").labelled().class_order() == ["gelé"]


def test_aliases_are_exact_and_case_blind():
    names = ["FogSmog", "SHINE", "raining", "rainbow", "train", "Cloudy"]
    assert [canonical(name) for name in names] == ["Fog", "Clear", "Rain", "rainbow", "train", "cloudy"]


def test_labels_have_parts_only_if_all_do():
    assert label_parts(["WetCloudyNoon", "rainy_dawn/dusk"]) == {
        "weather": ["WetCloudy", "rainy"],
        "time": ["Noon", "dawn/dusk"],
    }
    assert label_parts(["WetNoon", "fog"]) == label_parts(["midnight", "holiday"]) == {}
    assert involves_time(["fog", "night"]) and not involves_time(["fog", "rain"])
