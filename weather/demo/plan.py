"""Which frames a demo data set holds. Nothing here draws or touches the disk."""

from dataclasses import dataclass
from random import Random

CLIP_LENGTH = 3
TIMES = ("Noon", "Sunset", "Night")
WEATHERS = ("Clear", "Cloudy", "Wet", "WetCloudy", "SoftRain", "MidRain", "HardRain")
DOMAIN_CLASSES = {"Clear": "Clear", "Fog": "Fog", "Rain": "MidRain", "Sand": "Sand", "Snow": "Snow"}
CARLA_SPELLING = {"MidRainNoon": "MidRainyNoon", "MidRainNight": "MidRainyNight"}
PRESETS = {CARLA_SPELLING.get(w + t, w + t): (w, t) for w in WEATHERS for t in TIMES}
PRESETS |= {"Default": ("Fair", "Noon"), "DustStorm": ("Sand", "Noon")}


@dataclass(frozen=True)
class Frame:
    """Everything that decides one picture."""

    path: str
    weather: str
    time: str
    place: str  # seeds the scenery, the clouds and the camera
    cars: int
    step: int = 0  # position within the clip
    headway: float = 7.0  # least distance to a vehicle, in metres
    town: float | None = None  # share of plots that are built on; None leaves it to the place
    dashcam: bool = False


def collection(frames: int, seed: int = 0) -> list[Frame]:
    """Plan exactly `frames` frames, in short clips, spread evenly over `<n>_cars/<Preset>/<number>.png`."""
    # 2_cars comes first and so is never the smaller folder: every clip that is revisited exists.
    cells = [(cars, turn, preset) for cars in (2, 1, 0) for turn, preset in enumerate(PRESETS)]
    planned = []
    for (cars, turn, preset), count in zip(cells, _shares(frames, len(cells)), strict=True):
        for number in range(count):
            clip, step = divmod(number, CLIP_LENGTH)
            # One 2_cars clip in seven is seen again from another folder. Its traffic keeps far off, so the two match.
            revisited = (clip + turn) % 7 == 0
            shared = revisited and cars == (clip + turn) % 2
            place = f"{seed}/{2 if shared else cars}/{preset}/{clip}"
            path = f"{cars}_cars/{preset}/{number:06d}.png"
            weather, time = PRESETS[preset]
            planned.append(Frame(path, weather, time, place, cars, step, headway=32.0 if revisited else 7.0))
    return planned


def domains(frames: int, seed: int = 0) -> list[Frame]:
    """Plan `frames` country photographs in `source/<class>/` and as many dash-camera streets in `target/<class>/`."""
    planned = []
    for domain, town, dashcam in (("source", 0.05, False), ("target", 0.9, True)):
        for (name, weather), count in zip(DOMAIN_CLASSES.items(), _shares(frames, len(DOMAIN_CLASSES)), strict=True):
            for number in range(count):
                path = f"{domain}/{name}/{number:06d}.png"
                place = f"{seed}/{path}"
                time = "Sunset" if Random(place).random() < 0.2 else "Noon"
                planned.append(Frame(path, weather, time, place, number % 3, town=town, dashcam=dashcam))
    return planned


def _shares(frames: int, folders: int) -> list[int]:
    if frames < folders:
        raise ValueError(f"The demo needs at least {folders} frames, one for each folder; got {frames}.")
    return [frames // folders + (index < frames % folders) for index in range(folders)]
