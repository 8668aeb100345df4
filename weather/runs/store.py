"""The one rule for saved work.

Each unit records its inputs, the revision of the code, and the saved units that it was built on. It is reused when
all three match. If only a unit beneath it was deleted and made again, it is made again too. Under other inputs or
another revision the run stops and names the change, so that work is neither mixed nor overwritten.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from weather.errors import InputError
from weather.records.common import Origin, Record
from weather.runs import ranks, receipts
from weather.runs.files import file_digest, remove_partials
from weather.runs.formats import Format, encode_json, plain
from weather.runs.progress import progress

PROGRESS_SUFFIX = ".progress"

T = TypeVar("T")
U = TypeVar("U")
Inputs = Mapping[str, object]


class Store:
    """One section of a run folder, all of whose work shares some `conditions`.

    Raise a section's `revision` whenever the same inputs would give other results. `tables` names the files that will
    be published, so that one of the user's in their place stops the run before the long work.
    """

    def __init__(self, folder: Path, revision: int, conditions: Inputs, tables: Sequence[str] = ()) -> None:
        self.folder, self.revision, self.conditions = folder, revision, plain(conditions)

        def prepare_folder() -> None:
            for name in ("conditions.json", "results.json", *tables):
                receipts.verify(folder / name)
            remove_partials(folder)

        self.require(conditions)
        ranks.on_first(prepare_folder)
        self.publish("conditions.json", encode_json({"revision": revision, **self.conditions}))

    def require(self, inputs: Inputs) -> None:
        """Stop if anything in the folder was computed from other values of these inputs."""
        wanted = Origin(revision=self.revision, inputs=plain(inputs), built_on={})

        def check_all() -> None:
            for origin in receipts.origins_under(self.folder):
                self.check(origin, wanted)

        ranks.on_first(check_all)

    def check(self, saved: Origin, wanted: Origin) -> None:
        before = {"revision of the code": saved.revision, **saved.inputs}
        now = {"revision of the code": wanted.revision, **wanted.inputs}
        changes = [
            f"{name}: was {_short(before[name])}, now {_short(value)}"
            for name, value in now.items()
            if name in before and before[name] != value
        ]
        if changes:
            raise self.conflict(changes)

    def conflict(self, changes: Sequence[str]) -> InputError:
        listed = "".join(f"\n  {change}" for change in changes)
        return InputError(
            f"{self.folder} holds work that was done under other conditions:{listed}\n"
            "Nothing was changed. Choose another --out, or delete that folder to start it again."
        )

    def unit(
        self, name: str, format: Format[T], inputs: Inputs | None = None, built_on: Sequence["Unit"] = ()
    ) -> "Unit[T]":
        """A place for one result, which depends on the section's conditions and on these."""
        return Unit(self, self.folder / name, format, self.conditions | plain(inputs or {}), tuple(built_on))

    def saved(self, pattern: str, format: Format[T]) -> list["Unit[T]"]:
        """The units of one kind that the folder holds, from earlier commands too, unless what they rest on is gone."""

        def find() -> list[Path]:
            return [path for path in sorted(self.folder.glob(pattern)) if self._stands(path)]

        return [Unit(self, path, format, self.conditions, ()) for path in ranks.on_first(find)]

    def _stands(self, path: Path) -> bool:
        origin = receipts.verify(path) if receipts.receipt_path(path).exists() else None
        if origin is None:
            return False
        beneath = {self.folder / name: content for name, content in origin.built_on.items()}
        return all(file.exists() and file_digest(file) == content for file, content in beneath.items())

    def publish(self, name: str, content: bytes) -> None:
        """Write a table or picture. Those are made again from the units by every run."""
        ranks.on_first(lambda: receipts.write(self.folder / name, content))

    def withdraw(self, name: str) -> None:
        """Remove a table that an earlier run published and this one has no rows for."""
        ranks.on_first(lambda: receipts.remove(self.folder / name))

    def publish_results(self, results: Record) -> None:
        """These keep the folder tied to its conditions even if every unit is deleted."""
        origin = Origin(revision=self.revision, inputs=self.conditions, built_on={})
        ranks.on_first(lambda: receipts.write(self.folder / "results.json", encode_json(results), origin))


@dataclass(frozen=True, eq=False)
class Unit(Generic[T]):
    """A value that is computed once and kept in a file."""

    store: Store
    path: Path
    format: Format[T]
    inputs: dict[str, object]
    built_on: tuple["Unit", ...]

    def origin(self) -> Origin:
        beneath = {unit.path.relative_to(self.store.folder).as_posix(): unit.digest() for unit in self.built_on}
        return Origin(revision=self.store.revision, inputs=self.inputs, built_on=beneath)

    def digest(self) -> str:
        receipts.verify(self.path)
        return file_digest(self.path) if self.path.exists() else "missing"

    def is_done(self) -> bool:
        saved, wanted = receipts.verify(self.path), self.origin()
        if saved is None:
            return False
        self.store.check(saved, wanted)
        return saved.built_on == wanted.built_on

    def load(self) -> T:
        receipts.verify(self.path)
        return self.format.read(self.path)

    def save(self, value: T) -> None:
        receipts.write(self.path, self.format.encode(value), self.origin())
        if self.path.suffix != PROGRESS_SUFFIX:
            receipts.remove(self.path.with_suffix(PROGRESS_SUFFIX))

    def progress(self, format: Format[U]) -> "Unit[U]":
        """Where the work towards this unit is kept until the unit itself is saved."""
        return Unit(self.store, self.path.with_suffix(PROGRESS_SUFFIX), format, self.inputs, self.built_on)


def complete(work: Mapping[Unit[T], Callable[[], T]], title: str, noun: str) -> None:
    """Compute and save the units that are not done, dealt out across the ranks, and wait until all are."""
    units = list(work)
    missing = ranks.on_first(lambda: [i for i, unit in enumerate(units) if not unit.is_done()])
    with progress(title, len(units), noun, done=len(units) - len(missing)) as bar:
        for i in ranks.deal(missing):
            units[i].save(work[units[i]]())
            bar.update(min(ranks.world_size(), len(units) - bar.n))
    ranks.wait()


def _short(value: object) -> str:
    is_digest = isinstance(value, str) and len(value) == 64
    return str(value)[:12] if is_digest else str(value)
