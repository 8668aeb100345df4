"""Each step of the audit is saved a case at a time, so that a run can stop anywhere and ranks can share it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from weather.audit.model import AuditedModel
from weather.audit.panel import Case
from weather.config import REFERENCES
from weather.data.collection import Collection
from weather.records.audit import Behaviour, CaseMaps, IgMap
from weather.records.common import Record
from weather.runs import ranks
from weather.runs.formats import Format, encode_arrays, read_arrays, rows_format
from weather.runs.store import Inputs, Store, Unit, complete

T = TypeVar("T")
R = TypeVar("R", bound=Record)
Rows = list[tuple[Case, R]]
SavedMaps = Mapping[Case, Unit[CaseMaps]]


@dataclass(frozen=True)
class CaseWork:
    """A step that is not `wanted` computes nothing, but gives what an earlier command has finished."""

    store: Store
    audited: AuditedModel
    data: Collection
    behaviour: Unit[Behaviour]  # everything is built on it

    def input(self, case: Case) -> Tensor:
        return self.audited.model.inputs.read(self.data, [case.index])

    def maps(
        self, weights: str, cases: Sequence[Case], explain: Callable[[Case, Tensor], CaseMaps], wanted: bool = True
    ) -> SavedMaps:
        units = {case: self.store.unit(f"maps/{case.id}-{weights}.npz", MAPS, {}, [self.behaviour]) for case in cases}
        return self._complete(units, explain, f"Explaining ({weights})", wanted)

    def rows(
        self,
        step: str,
        kind: type[R],
        cases: Sequence[Case],
        compute: Callable[[Case, Tensor], list[R]],
        from_maps: Sequence[SavedMaps] = (),
        inputs: Inputs | None = None,
        wanted: bool = True,
    ) -> Rows[R]:
        units = {}
        for case in cases:
            built_on: list[Unit] = [self.behaviour, *(maps[case] for maps in from_maps)]
            units[case] = self.store.unit(f"cases/{case.id}-{step}.json", rows_format(kind), inputs, built_on)
        done = self._complete(units, compute, step.capitalize(), wanted)
        return [(case, row) for case, unit in done.items() for row in unit.load()]

    def _complete(
        self, units: dict[Case, Unit[T]], compute: Callable[[Case, Tensor], T], title: str, wanted: bool
    ) -> dict[Case, Unit[T]]:
        def run(case: Case) -> T:
            return compute(case, self.input(case))

        if wanted:
            complete({unit: partial(run, case) for case, unit in units.items()}, title, "case")
        elif not ranks.on_first(lambda: all(unit.is_done() for unit in units.values())):
            return {}
        return units


def _read_maps(path: Path) -> CaseMaps:
    arrays = read_arrays(path)
    ig = {
        name: IgMap(
            attribution=arrays[f"ig-{name}"],
            nodes=int(arrays[f"ig-{name}-nodes"]),
            residual=float(arrays[f"ig-{name}-residual"]),
            converged=bool(arrays[f"ig-{name}-converged"]),
        )
        for name in REFERENCES
    }
    return CaseMaps(grad_cam=arrays["grad-cam"], ig=ig)


MAPS = Format(lambda maps: encode_arrays(maps.as_arrays()), _read_maps)
