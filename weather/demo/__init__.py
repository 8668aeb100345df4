"""Seeded synthetic driving scenes. Plan with `collection` or `domains`, then `render` each frame at any size."""

from weather.demo.compose import render
from weather.demo.plan import Frame, collection, domains

__all__ = ["Frame", "collection", "domains", "render"]
