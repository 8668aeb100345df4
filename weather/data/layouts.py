"""How data sets lie on disk. Each rule reads relative paths, and returns None if the layout is not its own."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from weather.data import published
from weather.data.folders import read_folders
from weather.data.listing import Contents, Listing, Sample, find_contents
from weather.data.manifest import read_manifest
from weather.errors import InputError

OUTSIDE_LAYOUT = "masks and other images outside the layout"
RULES: tuple[Callable[[Path, Contents], Listing | None], ...] = (
    published.read_roboflow,
    published.read_acdc,
    published.read_bdd100k,
    published.read_carla,
    published.read_file_names,
)


def read_listing(source: Path) -> Listing:
    """The images of a folder or a CSV. Those whose class is not evident have an empty label."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if source.name == published.ROBOFLOW_TABLE:
        return published.read_roboflow_table(source)
    if source.is_file():
        return read_manifest(source)
    contents = find_contents(source)
    listing = _by_the_first_rule_that_fits(source, contents)
    outside = set(contents.images) - {sample.path for sample in listing.samples}
    listing.passed_over = contents.passed_over + Counter({OUTSIDE_LAYOUT: len(outside)})
    listing.samples += [Sample(path, source, blocked=True) for path in contents.blocked]
    return listing


def _by_the_first_rule_that_fits(root: Path, contents: Contents) -> Listing:
    for rule in RULES:
        listing = rule(root, contents)
        if listing is not None:
            return listing
    return read_folders(root, contents)
