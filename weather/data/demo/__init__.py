"""Seeded synthetic driving scenes. Plan with `collection` or `domains`, then `render` each frame at any size."""

from weather.data.demo.compose import render
from weather.data.demo.plan import Frame, collection, domains

__all__ = ["Frame", "collection", "domains", "render"]
