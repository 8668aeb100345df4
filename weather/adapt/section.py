"""The second paper in the run folder: source models, their teachers, and an ordinary checkpoint for every method."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from weather.accelerate import accelerate
from weather.adapt.loop import adapt
from weather.adapt.problem import Problem
from weather.adapt.selection import best
from weather.adapt.stages import describe, split_stages
from weather.adapt.teacher import Teacher, teach
from weather.config import AUTO_CANDIDATES, SOURCE_RECIPE, Adaptation
from weather.data.collection import Collection
from weather.data.domains import Domains
from weather.data.labels import involves_time
from weather.errors import InputError
from weather.models.checkpoint import load_checkpoint, read_card, save_checkpoint
from weather.models.epochs import progress_path
from weather.models.fits import fit
from weather.models.inputs import Preprocessing, outputs
from weather.models.weights import Start
from weather.runs import ranks
from weather.runs.files import read_arrays, write_arrays
from weather.runs.folder import claim, complete

FREE_TO_CHANGE = ("backbones", "methods", "seeds", "classes", "weights", "demo_frames")
REVISION = 2  # of the teacher and the methods: it rises whenever the same settings would give another model


class AdaptationSection:
    def __init__(
        self, folder: Path, domains: Domains, settings: Adaptation, starts: Sequence[Start], device: torch.device
    ) -> None:
        self.folder, self.domains, self.settings, self.device = folder, domains, settings, device
        self.starts = {start.arch: start for start in starts}
        self.pairs = [(arch, seed) for arch in self.starts for seed in settings.seeds]
        self.preprocessing = Preprocessing(settings.size)
        jitter = 0.0 if involves_time(domains.source.classes) else SOURCE_RECIPE.jitter  # it would alter the label
        self.recipe = replace(SOURCE_RECIPE, epochs=settings.epochs, batch=settings.batch, jitter=jitter)
        self.conditions = {key: value for key, value in asdict(settings).items() if key not in FREE_TO_CHANGE}
        self.conditions["jitter"] = jitter
        if settings.select == "oracle" and not domains.scored["target"].any():
            raise InputError("--select oracle needs target labels, and no target image has one of the classes.")
        weights = {f"{start.arch} weights": start.digest for start in starts}
        claim(folder / "conditions.json", domains.facts() | self.conditions | weights)
        ranks.on_first(lambda: domains.split.write(folder / "split.csv"))
        self.problem = lru_cache(1)(self._load_problem)

    def model_path(self, arch: str, method: str, seed: int) -> Path:
        marked = "-oracle" if self.settings.select == "oracle" and method != "source-only" else ""
        return self.folder / "models" / f"{arch}-{method}{marked}-seed{seed}.safetensors"

    def teacher_path(self, arch: str, seed: int) -> Path:
        return self.folder / "teachers" / f"{arch}-seed{seed}.npz"

    def epochs_path(self, checkpoint: Path) -> Path:
        """The target's predictions after each epoch."""
        return self.folder / "epochs" / f"{checkpoint.stem}.npz"

    def train_sources(self) -> None:
        train = partial(
            fit, recipe=self.recipe, split=self.domains.split, images=self.domains.source.pixels,
            preprocessing=self.preprocessing, device=self.device,
        )  # fmt: skip
        units = {
            self.model_path(arch, "source-only", seed): partial(train, start=self.starts[arch], seed=seed)
            for arch, seed in self.pairs
        }
        complete(units, "Source models", "fit")

    def build_teachers(self) -> None:
        descriptions = {self.descriptions_path(arch): partial(self._describe, arch) for arch in self.starts}
        complete(descriptions, "Describing", "backbone")
        complete({self.teacher_path(*pair): partial(self._teach, *pair) for pair in self.pairs}, "Teachers", "model")

    def adapt(self) -> None:
        wanted = self.settings.methods + AUTO_CANDIDATES * ("auto" in self.settings.methods)
        units = {
            self.model_path(arch, method, seed): partial(self._adapt, arch, method, seed)
            for arch, seed in self.pairs
            for method in wanted
            if method not in ("source-only", "auto")
        }
        complete(units, "Adapting", "run")

    def choose_auto(self) -> None:
        """Among fixed candidates, so that the choice does not depend on which other methods were asked for."""
        pairs = self.pairs if "auto" in self.settings.methods else []
        complete({self.model_path(a, "auto", s): partial(self._choose, a, s) for a, s in pairs}, "Choosing", "model")

    def outputs(self, module: Callable[[Tensor], Tensor], data: Collection, indices: np.ndarray) -> Tensor:
        return outputs(module, self.preprocessing, data.pixels, indices, self.device)

    def _on_both(
        self, on_source: Callable[[Tensor], Tensor], on_target: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        source, target, train = self.domains.source, self.domains.target, self.domains.split["train"]
        return self.outputs(on_source, source, train), self.outputs(on_target, target, np.arange(len(target)))

    def descriptions_path(self, arch: str) -> Path:
        return self.folder / "teachers" / f"{arch}.npz"

    def _describe(self, arch: str, path: Path) -> None:
        model = self.starts[arch].new_model(2, "mlp", seed=0).eval()
        plain = partial(describe, split_stages(model.to(self.device, memory_format=torch.channels_last), arch))  # type: ignore[call-overload]
        source, target = self._on_both(plain, lambda x: (plain(x) + plain(x.flip(-1))) / 2)
        write_arrays(path, {"source": source, "target": target})

    def _teach(self, arch: str, seed: int, path: Path) -> None:
        self._refuse_other_revisions()
        stages = split_stages(load_checkpoint(self.model_path(arch, "source-only", seed))[0].to(self.device), arch)
        encoder = accelerate(stages.encoder)
        source, target = self._on_both(encoder, encoder)
        logits = stages.head.cpu()(target).detach()
        saved = {"source": source, "target": target, "unadapted": logits.argmax(dim=1), "revision": REVISION}
        write_arrays(path, saved | self.teacher(arch, target, logits)._asdict())

    def teacher(self, arch: str, features: Tensor, logits: Tensor, part: np.ndarray | slice = slice(None)) -> Teacher:
        """For a source model with this output on the target, or on that part of it."""
        described = read_arrays(self.descriptions_path(arch))
        source, target = torch.from_numpy(described["source"]), torch.from_numpy(described["target"][part])
        return teach(source, self._source_labels(), target, features, logits)

    def _refuse_other_revisions(self) -> None:
        """Finished work of another revision stays usable, but its tables must not take in new runs."""
        for path in sorted(self.folder.glob("teachers/*-seed*.npz")):
            if (revision := read_arrays(path, only=["revision"]).get("revision", 1)) != REVISION:
                raise InputError(
                    f"{self.folder} was adapted by revision {revision} of the methods, and this release has revision "
                    f"{REVISION}. Nothing was overwritten. Choose another --out; or, to keep the source models, delete "
                    f"{path.parent} and every file in {self.folder / 'models'} that is not source-only."
                )

    def _source_labels(self) -> Tensor:
        return torch.from_numpy(self.domains.source.labels[self.domains.split["train"]])

    def _load_problem(self, arch: str, seed: int) -> Problem:
        self._refuse_other_revisions()
        model = load_checkpoint(self.model_path(arch, "source-only", seed))[0].to(self.device)
        saved = read_arrays(self.teacher_path(arch, seed))
        source, target, labels = (torch.from_numpy(saved[name]) for name in ("source", "target", "labels"))
        return Problem(
            model, arch, self.preprocessing, self.device,
            self.domains.source.pixels, self.domains.split["train"], self._source_labels(), source,
            self.domains.target.pixels, target, labels, may_jitter=bool(self.recipe.jitter),
        )  # fmt: skip

    def _adapt(self, arch: str, method: str, seed: int, path: Path) -> None:
        is_oracle = self.settings.select == "oracle"
        labels = self.domains.target.labels_in(self.domains.source.classes) if is_oracle else None
        found = adapt(method, self.problem(arch, seed), self.settings, seed, labels, progress_path(path))
        card, epoch = read_card(self.model_path(arch, "source-only", seed)), best(found.history)
        about = {"method": method, "select": self.settings.select, "epoch": epoch, "history": found.history}
        write_arrays(self.epochs_path(path), {"predictions": found.predictions})
        save_checkpoint(path, found.model, replace(card, training=card.training | {"adaptation": about}))
        progress_path(path).unlink(missing_ok=True)
        ranks.say(f"{path.stem}: epoch {epoch} of {len(found.history) - 1} is selected")

    def _choose(self, arch: str, seed: int, path: Path) -> None:
        sources = [self.model_path(arch, method, seed) for method in AUTO_CANDIDATES]
        adapted = [read_card(source).training["adaptation"] for source in sources[1:]]
        candidates = [adapted[0]["history"][0], *(about["history"][about["epoch"]] for about in adapted)]
        choice = best(candidates)
        model, card = load_checkpoint(sources[choice])
        about = {"method": "auto", "select": self.settings.select, "chosen": AUTO_CANDIDATES[choice]}
        about["epoch"] = candidates[choice]["epoch"]
        save_checkpoint(path, model, replace(card, training=card.training | {"adaptation": about}))
