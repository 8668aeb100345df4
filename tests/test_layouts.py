import json

import pytest

from weather.data.labels import canonical, involves_time, label_parts
from weather.data.layouts import read_listing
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
        "rgb_anon/fog/train/GOPR1/GOPR1_frame_1_rgb_anon.png": ("fog", "", "GOPR1", "train"),
        "rgb_anon/fog/train_ref/GOPR1/GOPR1_frame_1_rgb_ref_anon.png": ("normal", "", "GOPR1", "train"),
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
    ],
)
def test_unclear_folders_are_refused(tmp_path, paths, message):
    touch(tmp_path, paths)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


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
