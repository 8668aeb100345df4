"""Put backdrop, scenery, lights and falling weather together, as a camera would record them."""

from collections.abc import Iterable
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from weather.demo.backdrop import ground, sky
from weather.demo.plan import Frame
from weather.demo.scenery import Scenery
from weather.demo.world import ASPECT, CAR, SKY, World, mix, ramp, rgb

Size = tuple[int, int]


def render(frame: Frame, width: int, height: int) -> tuple[Image.Image, Image.Image]:
    """Draw a frame: the RGB picture, and a mode-L mask of Cityscapes label ids. Every size shows the same scene."""
    world, size = World(frame), (width, height)
    scenery = Scenery(world)
    random = np.random.default_rng(Random(frame.place).getrandbits(64))
    u = (np.arange(width, dtype=np.float32)[None] + 0.5) * (ASPECT / width)
    v = (np.arange(height, dtype=np.float32)[:, None] + 0.5) / height
    horizon = max(1, round(world.horizon * height))
    x, y, z = np.array(scenery.corners).reshape(-1, 3).T
    surfaces = np.array([(0,) * 7, *scenery.surfaces], np.float32)  # row 0 stands for no polygon
    palette = _shade(world, surfaces)

    above = sky(world, u, v[:horizon])
    slant = (world.vanish - world.sun_u) * 3
    cast = world.project(x + slant * world.shadow_length * y, 0 * y, z - world.shadow_length * y)
    shadow = _rasterise(scenery, cast, scenery.solid[2:] if world.sunshine else (), size)[horizon:] > 0  # not the hills
    mirrored = None
    if world.puddles:
        reflected = _rasterise(scenery, world.project(x, -y, z), scenery.solid, size)[horizon:]
        mirrored = _overlay(above[:, np.maximum(horizon - 1 - np.arange(height - horizon), 0)], palette[reflected], 1)
    below, ground_labels = ground(world, u, v[horizon:], shadow, mirrored)

    # Pillow does not antialias polygons, so they are drawn at twice the size.
    polygons = _rasterise(scenery, world.project(x, y, z), range(len(scenery.spans)), (2 * width, 2 * height))
    picture = _overlay(np.concatenate([above, below], axis=1), palette.take(polygons), 2)
    polygons = polygons[::2, ::2]
    labels = np.concatenate([np.full((horizon, width), SKY), ground_labels])
    labels = np.where(polygons > 0, surfaces[:, 6].take(polygons), labels).astype(np.uint8)

    if scenery.lights:
        picture += _glare(world, np.array(scenery.lights, np.float32), u, v, labels != CAR)
    if world.particles:
        colour = rgb("#e8cc9c" if frame.weather == "Sand" else "#b4bed2" if world.night else "#f4f8ff")
        picture = mix(picture, colour, _particles(world, random, size))
    picture *= world.gain
    if frame.dashcam:
        bonnet = v > 0.8 + 0.1 * world.wind + 0.12 * (u - ASPECT / 2) ** 2
        labels[bonnet] = CAR
        picture = np.where(bonnet, world.haze * (1.25 - v), picture) * (1 - 0.25 * (u - ASPECT / 2) ** 2)
        picture = rgb("#242a22") + rgb("#c0c8b0") * picture + 0.02 * random.standard_normal(labels.shape, np.float32)
    planes = (ramp(picture) * 255 + 0.5).astype(np.uint8)
    return Image.merge("RGB", [Image.fromarray(plane) for plane in planes]), Image.fromarray(labels)


def _shade(world: World, surfaces: np.ndarray) -> np.ndarray:
    """Each polygon's colour under this light and haze, as RGBA packed in a uint32."""
    albedo, (sun, glow, distance, _) = surfaces.T[:3, None], surfaces.T[3:]
    light = world.ambient * (0.85 + 0.25 * sun) + world.sunlight * sun + world.night * 0.2 * np.exp(-distance / 25)
    colour = mix(world.haze, albedo * mix(light, 1, glow), np.exp(-distance / world.visibility))
    rgba = np.full((len(surfaces), 4), 255, np.uint8)
    rgba[:, :3], rgba[0] = 255 * ramp(colour[:, 0].T), 0
    return rgba.view(np.uint32)[:, 0]


def _rasterise(scenery: Scenery, uv: tuple[np.ndarray, np.ndarray], polygons: Iterable[int], size: Size) -> np.ndarray:
    """For each pixel, one more than the index of the foremost polygon, or 0."""
    points = (np.stack(uv, axis=1) * (size[0] / ASPECT, size[1])).ravel().tolist()
    canvas = Image.new("I", size)
    draw = ImageDraw.Draw(canvas)
    for index in polygons:
        draw.polygon(points[scenery.spans[index]], index + 1)
    return np.asarray(canvas)


def _overlay(picture: np.ndarray, packed: np.ndarray, scale: int) -> np.ndarray:
    # Empty pixels are transparent black, so the layer is premultiplied ("RGBa") and averages correctly.
    layer = Image.frombytes("RGBa", packed.shape[::-1], packed.tobytes()).reduce(scale)
    rgba = np.asarray(layer).transpose(2, 0, 1).astype(np.float32, order="C") / 255
    return picture * (1 - rgba[3]) + rgba[:3]


def _glare(world: World, lights: np.ndarray, u: np.ndarray, v: np.ndarray, open_ground: np.ndarray) -> np.ndarray:
    """A halo round each light and, on a wet road, a streak below it. Gaussians separate, so each sum is one product."""
    x, y, z = lights.T[:3]
    colour = lights.T[3:6, None] * np.exp(-z / world.visibility) * (0.6 if world.night else 0.2)
    radius = 0.004 + (0.22 + 0.04 * y) / z

    def spots(y: np.ndarray, wide: float, tall: float) -> np.ndarray:
        centre_u, centre_v = world.project(x, y, z)
        # The cap keeps the tails out of float32's slow subnormal range.
        down = np.exp(-np.minimum(((v - centre_v) / (tall * radius)) ** 2, 20))
        return (colour * down) @ np.exp(-np.minimum(((u.T - centre_u) / (wide * radius)) ** 2, 20)).T

    glare = spots(y, 0.8, 0.8) + 0.3 * spots(y, 2.6, 2.6)
    return glare + spots(-0.7 * y, 0.7, 4.5) * (open_ground & (v > world.horizon)) if world.puddles else glare


def _particles(world: World, random: np.random.Generator, size: Size) -> np.ndarray:
    """The opacity of falling rain, snow or blown sand."""
    canvas = Image.new("L", (2 * size[0], 2 * size[1]))
    draw, (width, height) = ImageDraw.Draw(canvas), canvas.size
    for left, top, nearness in random.random((round(world.particles), 3)).tolist():
        x, y = left * width, (1.1 * top - 0.1 + 0.012 * nearness * world.frame.step) * height
        if world.frame.weather == "Snow":
            radius = 0.002 + 0.008 * nearness**3
            draw.ellipse((x, y, x + 2 * radius * width / ASPECT, y + 2 * radius * height), 220)
            continue
        length, thickness = 0.04 + 0.08 * nearness, (0.003 + 0.004 * nearness) * width / ASPECT
        dx, dy = (2, 0.3 * world.wind) if world.frame.weather == "Sand" else (world.wind, 1)
        pixels = max(1, round(thickness))
        end = (x + dx * length * width / ASPECT, y + dy * length * height)
        draw.line((x, y, *end), min(255, round((100 + 70 * nearness) * thickness / pixels)), pixels)
    return np.asarray(canvas.reduce(2), np.float32) / 255
