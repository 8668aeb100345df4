"""The sky and the ground, shaded pixel by pixel. `u` is a row [1, columns] and `v` a column [rows, 1]."""

from functools import cache

import numpy as np

from weather.demo.world import ROAD, SIDEWALK, TERRAIN, World, mix, ramp, rgb

TILE = 256


@cache
def _tile() -> np.ndarray:
    frequency = np.hypot(np.fft.fftfreq(TILE)[:, None], np.fft.rfftfreq(TILE))
    spectrum = np.fft.rfft2(np.random.default_rng(0).standard_normal((TILE, TILE))) / (frequency**2 + 0.025**2) ** 1.05
    tile = np.fft.irfft2(spectrum)
    return np.pad((tile - tile.mean()) / tile.std(), (0, 1), "wrap").astype(np.float32).ravel()


def noise(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Fractal noise of unit variance, with features about 15 units across."""
    left, top, tile = np.floor(x), np.floor(y), _tile()
    at = (top.astype(np.intp) & TILE - 1) * (TILE + 1) + (left.astype(np.intp) & TILE - 1)
    upper, lower = (mix(tile.take(row), tile.take(row + 1), x - left) for row in (at, at + TILE + 1))
    return mix(upper, lower, y - top)


def sky(world: World, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    height = np.maximum(world.horizon - v, 0)
    from_sun = np.sqrt((u - world.sun_u) ** 2 + (v - world.sun_v) ** 2)
    colour = mix(world.zenith, world.skyline, np.exp(-4.5 * height))
    disc = ramp((0.028 - from_sun) * 150)
    if world.night:
        # A sheared lookup keeps the tile's repeats from lining up.
        stars = ramp(3 * noise(2300 * u + 900 * v * v + world.offset, 2300 * v + 700 * u * u) - 7.5)
        colour = colour + rgb("#dce4ff") * (disc + 0.2 * np.exp(-14 * from_sun) + 0.6 * stars)
    else:
        colour = colour + rgb("#ffe2a8") * (disc + 0.65 * np.exp(-9 * from_sun))

    distance = 24 / (height + 0.2)
    x, y = (u - world.vanish) * distance + world.offset, 1.3 * distance + 7 * world.offset
    billows = noise(x, y)
    thickness = billows + 4.4 * world.clouds - 2.1
    relief = billows - noise(x, y - 2)
    cloud = mix(world.cloud_lit, world.cloud_shade, ramp(0.26 * thickness + 0.2 * relief))
    colour = mix(colour, cloud + 0.8 * world.sunlight * np.exp(-5 * from_sun), ramp(1.3 * thickness))
    return mix(world.haze, colour, np.exp(-22 / world.visibility / (height + 0.03)))


def ground(
    world: World, u: np.ndarray, v: np.ndarray, shadow: np.ndarray, mirrored: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Colours and labels below the horizon. `mirrored` is what still water would show."""
    z = world.focal * world.eye / np.maximum(v - world.horizon, 1e-3)
    x, along = (u - world.vanish) * z / world.focal - world.sway(z), z + world.travelled
    aside, pixel = np.abs(x), z / world.focal * 2 * u[0, 0]  # a pixel's width in metres softens every edge
    near = np.exp(-z / 45)  # detail fades before it can alias
    patches = noise(7 * x + world.offset, 5 * along + 3 * world.offset)
    grain = near * noise(90 * x, 50 * along)

    def within(half_width: float, offset: np.ndarray) -> np.ndarray:
        return ramp((half_width - offset) / pixel + 0.5) * ramp(2 * half_width / pixel)

    road, paved = within(world.half_road, aside), within(world.half_road + world.pavement, aside)
    paint = within(0.08, aside) * (along % 7 < 3.5) + within(0.07, np.abs(aside - world.half_road + 0.35))
    slabs = 0.62 - 0.1 * near * (along % 2 < 0.12) + 0.14 * within(0.1, np.abs(aside - world.half_road))
    grey = mix(slabs, mix(world.asphalt, 0.92, paint), road)
    colour = mix(world.grass * (1 + 0.08 * grain), grey, paved) * (1 + 0.025 * grain + 0.03 * near * patches)
    if world.frame.weather == "Snow":
        colour = mix(colour, rgb("#f4f8ff") + 0.02 * grain, ramp(1.4 - 1.2 * road + 0.35 * patches + 0.15 * grain))
    if world.frame.weather == "Sand":
        colour = mix(colour, rgb("#cfa96e"), ramp(0.7 - 0.6 * road + 0.3 * patches + 0.1 * grain))

    light = world.ambient + world.sunlight * (1 - shadow)
    if world.night:
        from_lamp = (along - world.first_lamp + world.lamp_spacing / 2) % world.lamp_spacing - world.lamp_spacing / 2
        light = light + rgb("#b8925a") / (1 + (from_lamp**2 + (aside - world.half_road + 1.2) ** 2) / 14)
        light = light + rgb("#c8c4b0") * np.exp(-(((x - world.lane) / (0.6 + 0.2 * z)) ** 2) - ((z - 7) / 8) ** 2)
    colour = colour * light
    if mirrored is not None:
        water = ramp(3 * (patches + 0.12 * grain + 3 * world.puddles - 1.65)) * road
        colour = mix(colour * 0.68, mirrored, 0.14 * paved + water * (0.72 - 0.14 * near))
    labels = np.where(road > 0.5, ROAD, np.where(paved > 0.5, SIDEWALK, TERRAIN))
    return mix(world.haze, colour, np.exp(-z / world.visibility)), labels
