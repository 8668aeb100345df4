"""The summary and the page of `weather leaks`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from weather.data.images import read_image, resized
from weather.records.leaks import LeakRow, Leaks
from weather.report.blocks import Block, Chapter, Gallery, Table, picture, write_page
from weather.report.wording import counted

MAX_PAIRS, MAX_GROUPS, MAX_MEMBERS = 60, 12, 8
REASONS = {
    "identical": "Identical pixels",
    "named": "Named as copies of one photo",
    "near": "Nearly the same hash",
    "mirrored": "Mirrored copy",
    "turned": "Turned copy",
    "cropped": "Cropped or shifted copy",
    "retouched": "The same view, retouched or saved again",
    "neighbour": "Neighbouring frames",
    "indirect": "Linked through other images, or a known group",
}


def summarise(leaks: Leaks) -> list[str]:
    """The verdict, what it does not cover, and what else was found."""
    rows, images = leaks.rows, sum(leaks.sets.values())
    crossing = Counter(row.set for row in rows if row.crosses)
    if crossing:
        lines = [f"{crossing.total():,} of {images:,} images leak into another set. `weather split` repairs a split."]
    elif len(leaks.sets) < 2:
        lines = [f"The {images:,} images are one set, so no split was checked. Give two paths, or a path with splits."]
    else:
        lines = [f"No leak was found among the {images:,} images that were compared, in {len(leaks.sets):,} sets."]
    if leaks.unchecked:
        lines.append(f"Not compared, so they may hide leaks: {counted(leaks.unchecked)}.")
    if leaks.grouping == "paper":
        lines.append("The paper's hash misses most edited copies and neighbouring frames: try --grouping strict.")
    sizes = {row.group: row.size for row in rows if row.size > 1}
    lines.append(
        f"{sum(sizes.values()):,} images are in {len(sizes):,} groups of copies or neighbouring frames, the largest of "
        f"{max(sizes.values(), default=0):,}. Copies under different labels: "
        f"{sum(row.conflicting_labels for row in rows):,}. Flat frames: {sum(row.flat for row in rows):,}."
    )
    return lines


def crossing_pairs(leaks: Leaks) -> list[LeakRow]:
    """A row for each pair, the surest copies first."""
    pairs = {frozenset([row.path, row.matched_path]): row for row in reversed(leaks.rows) if row.crosses}
    return sorted(pairs.values(), key=lambda row: (row.match != "identical", -row.strength, row.path))


def write_leaks_page(path: Path, leaks: Leaks) -> None:
    crossing = Counter(row.set for row in leaks.rows if row.crosses)
    short = {name: Path(name).name or name for name in leaks.sets}
    if len(set(short.values())) < len(short):
        short = {name: name for name in leaks.sets}
    counts = [[short[name], f"{images:,}", f"{crossing[name]:,}"] for name, images in leaks.sets.items()]
    note = "An image leaks if another set holds a copy of it, or a neighbouring frame."
    blocks: list[Block] = [Table("sets", "Sets", note, ["Set", "Images", "Leaking"], counts, folded=len(counts) > 12)]

    pairs = crossing_pairs(leaks)
    if pairs:
        note = f"{min(len(pairs), MAX_PAIRS)} of {len(pairs):,}, worst first. leaks.csv lists every image."
        strips = [_pair(row, short) for row in pairs[:MAX_PAIRS]]
        blocks.append(Gallery("pairs", "Pairs that cross sets", note, strips, width=160))

    groups = [list(members) for _, members in groupby(leaks.rows, lambda row: row.group)]
    conflicts = [[row for row in group if row.conflicting_labels] for group in groups]
    for name, title, shown in [
        ("conflicts", "Copies under different labels", list(filter(None, conflicts))),
        ("largest", "The largest groups", sorted((g for g in groups if len(g) > 1), key=len, reverse=True)),
        ("flat", "Flat frames", [group for group in groups if group[0].flat]),
    ]:
        if shown:
            note = f"{min(len(shown), MAX_GROUPS)} of {len(shown):,}, a row each."
            blocks.append(Gallery(name, title, note, list(map(_group, shown[:MAX_GROUPS]))))
    write_page(path, "Weather audit: leaks", [Chapter("leaks", "Copies and neighbours", summarise(leaks), blocks)])


def _pair(row: LeakRow, short: Mapping[str, str]) -> tuple[str, list[tuple[str, str]]]:
    sides = [(row.path, short[row.set]), (row.matched_path, short[row.matched_set])]
    return REASONS[row.match], [(_picture(path, 240), f"{name}: {Path(path).name}") for path, name in sides]


def _group(rows: Sequence[LeakRow]) -> tuple[str, list[tuple[str, str]]]:
    leaders = {(row.set, row.label): row.path for row in reversed(rows)}.values()  # shown however large another set
    shown = sorted(rows, key=lambda row: row.path not in leaders)[:MAX_MEMBERS]
    return f"Group {rows[0].group}: {rows[0].size:,} images", [(_picture(row.path, 160), row.path) for row in shown]


def _picture(path: str, side: int) -> str:
    return picture(resized(read_image(path), side))
