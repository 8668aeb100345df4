"""The weather, light and camera of one frame.

World axes are metres: x right of the road's centre, y up, z along the road. Picture axes are in picture heights:
u rightward to 16/9, v downward to 1. Colours are display RGB, shaped [3, 1, 1] to broadcast over [3, rows, columns].
"""

from random import Random
from typing import Any, NamedTuple

import numpy as np

from weather.demo.plan import Frame

ASPECT = 16 / 9
ROAD, SIDEWALK, BUILDING, POLE, VEGETATION, TERRAIN, SKY, CAR = 7, 8, 11, 17, 21, 22, 23, 26  # Cityscapes ids


class Weather(NamedTuple):
    clouds: float  # 0 is an empty sky, 1 is overcast, more is darker still
    puddles: float
    visibility: float  # metres
    particles: int = 0  # raindrops, flakes or wisps of sand in view


WEATHER = {
    "Clear": Weather(0.05, 0, 1100),
    "Fair": Weather(0.35, 0, 900),
    "Cloudy": Weather(0.74, 0, 700),
    "Wet": Weather(0.05, 0.55, 1100),
    "WetCloudy": Weather(0.74, 0.55, 700),
    "SoftRain": Weather(0.95, 0.55, 450, 80),
    "MidRain": Weather(1.05, 0.65, 220, 250),
    "HardRain": Weather(1.15, 0.85, 95, 700),
    "Fog": Weather(1.0, 0, 32),
    "Snow": Weather(1.05, 0, 170, 260),
    "Sand": Weather(0.5, 0, 48, 130),
}
# Zenith, horizon, lit cloud, shaded cloud, ambient light, sunlight.
LIGHT = {
    "Noon": ("#3a78d0", "#bfdcf2", "#f6f6f8", "#7d8798", "#b4bccc", "#70624a"),
    "Sunset": ("#44588f", "#ffab62", "#f5ad8a", "#5b4e68", "#8a7884", "#8c501e"),
    "Night": ("#060b22", "#1d2a4e", "#666a80", "#24252f", "#363c54", "#080a10"),
}


def rgb(code: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(code[1:]), np.uint8).astype(np.float32).reshape(3, 1, 1) / 255


def mix(start: Any, end: Any, share: Any) -> np.ndarray:
    return start + (end - start) * share


def ramp(x: Any) -> np.ndarray:
    return np.minimum(np.maximum(x, 0), 1)


class World:
    """All that a clip holds fixed is drawn from its place; only `travelled` changes from frame to frame."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        between = Random(f"{frame.place}/world").uniform
        self.night, sunset = frame.time == "Night", frame.time == "Sunset"

        self.half_road, self.pavement = between(3.4, 5.6), between(1.2, 3)
        self.lamp_spacing, self.first_lamp = between(18, 28), between(5, 20)
        self.bend = between(-1, 1) * 0.0011
        self.offset = between(0, 200)  # into the noise behind clouds, puddles and grass
        self.asphalt, self.grass = between(0.26, 0.5), mix(rgb("#4c7a34"), rgb("#a09558"), between(0, 1))

        self.lane, self.eye, self.travelled = between(0.6, 2.8), between(1.4, 2.5), 0.05 * frame.step
        self.focal, self.horizon, self.vanish = between(0.85, 1.3), between(0.42, 0.64), between(0.27, 0.73) * ASPECT
        exposure, warmth = between(0.82, 1.22), between(-0.08, 0.08)
        self.gain = exposure * np.array([1 + warmth, between(0.98, 1.02), 1 - warmth], np.float32).reshape(3, 1, 1)

        typical = WEATHER[frame.weather]
        self.clouds, self.puddles = typical.clouds + between(-0.1, 0.1), typical.puddles * between(0.85, 1.15)
        self.visibility, self.particles = typical.visibility * between(0.7, 1.4), typical.particles * between(0.8, 1.25)
        self.wind = between(-0.3, 0.3)

        self.sun_u = self.vanish + between(-0.45, 0.45)
        self.sun_v = self.horizon - (between(0.07, 0.16) if sunset else between(0.3, 0.6))
        self.shadow_length = 3.0 if sunset else 0.7
        self.zenith, self.skyline, self.cloud_lit, self.cloud_shade, ambient, sunlight = map(rgb, LIGHT[frame.time])
        self.zenith = mix(self.zenith, self.skyline, between(0, 0.3))
        self.sunshine = min(1.0, max(0.0, 1.25 - 1.3 * self.clouds)) * min(1.0, self.visibility / 200)
        self.ambient, self.sunlight = ambient + sunlight * 0.3 * (1 - self.sunshine), sunlight * self.sunshine
        self.haze = mix(self.skyline, mix(self.cloud_lit, self.cloud_shade, 0.45), 0.8 * (1 - self.sunshine))
        if frame.weather == "Sand":
            self.haze = mix(rgb("#c99655"), rgb("#c4ab88"), between(0, 1))

    def sway(self, z: np.ndarray) -> np.ndarray:
        """How far right of the camera the road's centre lies at distance z."""
        return self.bend * np.minimum(z, 130) ** 2 - self.lane

    def project(self, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = np.maximum(z - self.travelled, 0.5)
        return self.vanish + self.focal * (x + self.sway(z)) / z, self.horizon + self.focal * (self.eye - y) / z
