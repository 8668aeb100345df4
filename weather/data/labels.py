"""What class names mean: CARLA's presets, aliases between data sets, and weather and time parts."""

import re
from collections.abc import Sequence

WEATHERS = ("Clear", "Cloudy", "Wet", "WetCloudy", "SoftRain", "MidRain", "HardRain")
TIMES = ("Noon", "Sunset", "Night")
SUPPLEMENTARY = ("Default", "DustStorm")  # presets that take part in grouping only
PRESETS = {name: name for name in [weather + time for weather in WEATHERS for time in TIMES] + [*SUPPLEMENTARY]}
PRESETS |= {f"MidRainy{time}": f"MidRain{time}" for time in TIMES}  # CARLA's own spelling

PAPER_CLASSES = {
    "Clear": ("sunny", "shine"),
    "Fog": ("foggy", "fogsmog", "haze", "mist"),
    "Rain": ("rainy", "raining"),
    "Sand": ("sandstorm", "dusty"),
    "Snow": ("snowy", "snowing"),
}
ALIASES = {alias.lower(): name for name, aliases in PAPER_CLASSES.items() for alias in (name, *aliases)}

TIME_WORDS = ("noon", "sunset", "sunrise", "night", "daytime", "day", "dawn/dusk", "dawn", "dusk", "twilight")
_JOINT = re.compile(rf"(.+?)(?:[ _+-]+|(?<=[a-z])(?=[A-Z]))((?i:{'|'.join(TIME_WORDS)}))")

# Words by which a level of folders is told to be the class, or not to be.
CONDITIONS = {
    *ALIASES,
    *TIME_WORDS,
    *("cloudy", "cloud", "clouds", "overcast", "sun", "hazy", "misty", "smog", "dust", "storm", "stormy"),
    *("drizzle", "hail", "sleet", "dry", "wet", "damp", "ice", "icy", "slush", "frost", "nighttime"),
}
DEGREES = {"no", "not", "light", "soft", "mid", "medium", "moderate", "heavy", "hard", "dense", "partly"}
PLACES = {
    *("cam", "camera", "view", "front", "rear", "back", "left", "right", "north", "south", "east", "west"),
    *("town", "city", "site", "station", "location", "route", "scene"),
    *("run", "drive", "clip", "video", "seq", "sequence", "session", "capture", "batch", "part", "fold"),
}


def canonical(name: str) -> str:
    """The second paper's name for a class, by exact, case-blind match; any other name is a class of its own."""
    return ALIASES.get(name.lower(), name.lower())


def words(name: str) -> list[str]:
    """`HeavyRain_02` as heavy, rain and 02."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+", name)]


def is_condition(name: str) -> bool:
    """Whether a folder name is evidently that of a class."""
    if name.lower() in TIME_WORDS or _JOINT.fullmatch(name):
        return True
    named = set(words(name)) - DEGREES
    return name.lower() in CONDITIONS or (bool(named) and named <= CONDITIONS)


def is_place(name: str) -> bool:
    """Whether a folder name is evidently that of a camera, a place or a recording."""
    return not PLACES.isdisjoint(words(name))


def involves_time(classes: Sequence[str]) -> bool:
    return any(name.lower() in TIME_WORDS or _JOINT.fullmatch(name) for name in classes)


def label_parts(classes: Sequence[str]) -> dict[str, list[str]]:
    """The weather and the time of each class, if all are named like `HardRainNight` or `rainy_night`."""
    matches = [match for match in map(_JOINT.fullmatch, classes) if match]
    if len(matches) < len(classes):
        return {}
    return {"weather": [match[1] for match in matches], "time": [match[2] for match in matches]}
