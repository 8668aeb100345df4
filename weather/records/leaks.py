"""What `weather leaks` finds."""

from weather.records.common import Record


class LeakRow(Record, kw_only=True):
    """A row of `leaks.csv`: an image that is flat, or is linked to another."""

    group: int
    size: int
    crosses: bool  # it leaks into another set
    set: str
    path: str
    label: str
    match: str = ""  # the reason for its strongest link; to another set, if it crosses
    distance: int | None = None  # in bits of the hash, to the image at the other end of that link
    conflicting_labels: bool
    flat: bool
    matched_path: str = ""
    matched_set: str = ""
    strength: float = 0.0


class Leaks(Record, kw_only=True):
    grouping: str
    sets: dict[str, int]  # how many images each holds
    unchecked: dict[str, int]  # what could not be compared
    rows: list[LeakRow]
