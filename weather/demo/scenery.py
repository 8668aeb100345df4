"""Hills, buildings, trees, lamps and vehicles, as flat polygons listed from back to front."""

from math import cos, sin, tau
from random import Random

from weather.demo.world import BUILDING, CAR, POLE, ROAD, TERRAIN, VEGETATION, World

Colour = tuple[float, float, float]
WALLS = ((0.72, 0.42, 0.33), (0.85, 0.78, 0.64), (0.6, 0.63, 0.68), (0.88, 0.86, 0.82), (0.46, 0.38, 0.35))
PAINTS = ((0.75, 0.12, 0.1), (0.9, 0.9, 0.9), (0.14, 0.3, 0.62), (0.2, 0.21, 0.24), (0.9, 0.7, 0.15), (0.6, 0.64, 0.68))
GLASS, RUBBER, STEEL, BARK = (0.17, 0.23, 0.3), (0.06, 0.06, 0.07), (0.3, 0.32, 0.34), (0.28, 0.2, 0.14)
LAMPLIGHT, HEADLIGHT, TAIL_LIGHT = (1.0, 0.82, 0.52), (1.0, 0.97, 0.86), (1.0, 0.13, 0.08)
CROWN = [(cos(tau * k / 9), sin(tau * k / 9)) for k in range(9)]


class Scenery:
    def __init__(self, world: World) -> None:
        self.world, self.random = world, Random(f"{world.frame.place}/scenery")
        self.corners: list[float] = []  # x, y, z of every polygon, end to end
        self.spans: list[slice] = []  # each polygon's part of the projected u, v list
        self.surfaces: list[tuple[float, ...]] = []  # red, green, blue, sun, glow, distance, label
        self.solid: list[int] = []  # the polygons large enough to cast a shadow and show in a puddle
        self.lights: list[tuple[float, ...]] = []  # x, y, z, red, green, blue
        between, kerb = self.random.uniform, world.half_road

        for z, height in ((900.0, between(20, 170)), (450.0, between(5, 50))):
            a, b = between(0, tau), between(0, tau)
            ridge = [(k * z / 16, height * (1 + 0.6 * sin(k / 4 + a) + 0.2 * sin(k / 1.3 + b))) for k in range(-28, 29)]
            self.upright([(-2 * z, 0), *ridge, (2 * z, 0)], z, (0.25, 0.38, 0.3), TERRAIN)
        for side in (-1, 1):
            town = between(-0.1, 1.1) if world.frame.town is None else world.frame.town
            far = between(110, 140)
            while far > 12:
                length, x = between(9, 15) + far / 10, side * (kerb + world.pavement + between(1.5, 6))
                if self.random.random() < town:
                    self.building(x, side, far - length, far)
                elif self.random.random() < 0.75:
                    self.tree(x + side * between(0, 10), far - length / 2, between(5, 12))
                far -= length + between(0, 3)
        for k in range(4, -1, -1):
            z = world.first_lamp + k * world.lamp_spacing
            for side in (-1, 1):
                if self.random.random() < 0.5:
                    self.tree(side * (kerb + world.pavement), z + between(4, 12), between(4, 7))
                self.lamp(side * (kerb + 0.4), side, z)
        near = world.frame.headway + between(0, 8)
        lanes = self.random.sample((-1, 1), 2)
        for lane, z in [(lanes[0], near + between(4, 14)), (lanes[1], near)][2 - world.frame.cars :]:
            self.vehicle(lane * kerb / 2, z + world.travelled, oncoming=lane < 0)

    def add(
        self, corners: list[float], colour: Colour, label: int, sun: float = 0.4, glow: bool = False, solid: bool = True
    ) -> None:
        if solid or glow:
            self.solid.append(len(self.spans))
        self.spans.append(slice(len(self.corners) // 3 * 2, (len(self.corners) + len(corners)) // 3 * 2))
        self.corners += corners
        self.surfaces.append((*colour, sun, glow, corners[2], label))

    def upright(
        self, outline: list[tuple[float, float]], z: float, colour: Colour, label: int, sun: float = 0.4
    ) -> None:
        self.add([value for x, y in outline for value in (x, y, z)], colour, label, sun)

    def light(self, x: float, y: float, z: float, half_width: float, colour: Colour, label: int) -> None:
        lit = self.world.frame.time != "Noon" or self.world.visibility < 150
        if lit:
            self.lights.append((x, y, z, *colour))
        self.add(_panel(x - half_width, x + half_width, y - 0.08, y + 0.08, z, z), colour, label, glow=lit)

    def building(self, x: float, side: int, near: float, far: float) -> None:
        floors, bays = self.random.choice((1, 2, 2, 3, 3, 4, 5)), self.random.randint(2, 4)
        wall, top, outer = self.random.choice(WALLS), 3 * floors + 1, x + side * 3.2 * bays
        facing_sun = float(side * (self.world.sun_u - self.world.vanish) < 0)
        for x0, x1, z0, z1, sun, columns in ((x, x, near, far, facing_sun, 4), (x, outer, near, near, 0.4, bays)):
            self.add(_panel(x0, x1, 0, top, z0, z1), wall, BUILDING, sun)
            self.add(_panel(x0, x1, top - 0.35, top + 0.1, z0, z1), STEEL, BUILDING, sun, solid=False)
            dx, dz = (x1 - x0) / columns, (z1 - z0) / columns
            for floor, column in ((f, c + 0.25) for f in range(floors if near < 70 else 0) for c in range(columns)):
                lit = self.random.random() < 0.3 and self.world.night
                left, y, z = x0 + column * dx, 3 * floor + 1.2, z0 + column * dz
                pane = _panel(left, left + dx / 2, y, y + 1.5, z, z + dz / 2)
                self.add(pane, (0.85, 0.68, 0.38) if lit else GLASS, BUILDING, glow=lit, solid=False)

    def tree(self, x: float, z: float, height: float) -> None:
        between = self.random.uniform
        leaves = (between(0.14, 0.34), between(0.32, 0.44), between(0.12, 0.2))
        self.add(_panel(x - height / 40, x + height / 40, 0, height / 2, z, z), BARK, VEGETATION)
        conifer, tiers = between(0, 1) < 0.3, 7 if z < 50 else 4
        for tier in range(tiers):
            rise = tier / tiers
            colour = (leaves[0] * (0.7 + 0.7 * rise), leaves[1] * (0.7 + 0.7 * rise), leaves[2])
            if self.world.frame.weather == "Snow" and tier % 2:
                colour = (0.9, 0.93, 0.97)
            if conifer:
                y, r = height * (0.18 + 0.7 * rise), height * 0.27 * (1.05 - rise)
                outline = [(x - r, y), (x + r, y), (x, y + height * 0.35)]
            else:
                middle, y = x + height * between(0.05, 0.2) * (-1) ** tier * (1.2 - rise), height * (0.5 + 0.42 * rise)
                radii = [height * between(0.15, 0.21) for _ in CROWN]
                outline = [(middle + r * c, y + r * s) for r, (c, s) in zip(radii, CROWN, strict=True)]
            self.upright(outline, z, colour, VEGETATION, sun=rise)

    def lamp(self, x: float, side: int, z: float) -> None:
        head = x - side * 1.6
        self.add(_panel(x - 0.06, x + 0.06, 0, 6, z, z), STEEL, POLE)
        self.upright([(x, 5.9), (x, 6), (head, 6.4), (head, 6.3)], z, STEEL, POLE)
        self.light(head, 6.25, z, 0.3, LAMPLIGHT, POLE)

    def vehicle(self, x: float, z: float, oncoming: bool) -> None:
        paint, roof = self.random.choice(PAINTS), self.random.uniform(1.4, 1.85)
        inward = -1 if x > self.world.lane else 1
        flank, cabin = x + 0.88 * inward, x + 0.66 * inward
        self.add([x - 0.9, 0, z, x + 0.9, 0, z, x + 0.9, 0, z + 3.8, x - 0.9, 0, z + 3.8], (0.13, 0.13, 0.14), ROAD)
        for wheel, ahead in ((flank - 0.13 * inward, 2.8), (x - 0.72, 0.2), (x + 0.72, 0.2)):
            self.add(_panel(wheel - 0.14, wheel + 0.14, 0, 0.5, z + ahead, z + ahead), RUBBER, CAR)
        self.add([flank, 0.95, z, flank, 0.95, z + 3.6, cabin, roof, z + 2.5, cabin, roof, z + 0.4], GLASS, CAR)
        self.add(_panel(flank, flank, 0.25, 0.97, z, z + 3.8), paint, CAR, sun=0)
        self.add(
            [x - 0.66, roof, z, x + 0.66, roof, z, x + 0.66, roof, z + 2.5, x - 0.66, roof, z + 2.5], paint, CAR, 1
        )
        body = [(0.84, 0.25), (0.9, 0.5), (0.88, 0.95), (0.7, roof - 0.06), (0.55, roof)]
        for half, colour in (
            (body, paint),
            ([(0.73, 1.0), (0.6, roof - 0.1)], GLASS),
            ([(0.82, 0.24), (0.88, 0.42)], RUBBER),
        ):
            self.upright([(x + w, y) for w, y in half] + [(x - w, y) for w, y in half[::-1]], z, colour, CAR)
        self.add(_panel(x - 0.24, x + 0.24, 0.52, 0.65, z, z), WALLS[3], CAR)
        for offset in (-0.63, 0.63):
            self.light(x + offset, 0.77, z, 0.19, HEADLIGHT if oncoming else TAIL_LIGHT, CAR)


def _panel(x0: float, x1: float, y0: float, y1: float, z0: float, z1: float) -> list[float]:
    """An upright rectangle that stands on the line from (x0, z0) to (x1, z1)."""
    return [x0, y0, z0, x1, y0, z1, x1, y1, z1, x0, y1, z0]
