"""The contact sheet of `weather leaks`."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from weather.data.images import read_image, resized
from weather.report.blocks import Chapter, Gallery, picture, write_page

Row = dict

MAX_GROUPS, MAX_MEMBERS = 12, 8


def write_contact_sheet(path: Path, rows: Sequence[Row], summary: str) -> None:
    groups = [list(members) for _, members in groupby(rows, lambda row: row["group"])]
    kinds = {
        "Groups that cross sets": [group for group in groups if group[0]["crosses"]],
        "Groups with conflicting labels": [group for group in groups if group[0]["conflicting_labels"]],
        "The largest groups": sorted((group for group in groups if len(group) > 1), key=len, reverse=True),
        "Flat frames": [group for group in groups if group[0]["flat"]],
    }
    galleries = [
        Gallery(
            f"kind-{i}",
            title,
            f"{min(len(found), MAX_GROUPS)} of {len(found):,}, a row each; leaks.csv lists all. Captions say how an "
            "image matches the first of its group.",
            [_strip(group) for group in found[:MAX_GROUPS]],
        )
        for i, (title, found) in enumerate(kinds.items())
        if found
    ]
    write_page(path, "Weather audit: leaks", [Chapter("leaks", "Near duplicates", [summary], galleries)])


def _strip(group: list[Row]) -> tuple[str, list[tuple[str, str]]]:
    leaders = {row["set"]: row["path"] for row in reversed(group)}.values()  # every set is shown, however large another
    shown = sorted(group, key=lambda row: row["path"] not in leaders)[:MAX_MEMBERS]
    pictures = [(picture(resized(read_image(row["path"]), 160)), f"{row['path']} ({row['match']})") for row in shown]
    return f"Group {group[0]['group']}: {len(group):,} images", pictures
