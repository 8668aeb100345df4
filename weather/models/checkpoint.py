"""A trained model in one safetensors file, with its description as JSON under the metadata key `weather`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import nn

from weather.config import BACKBONES, Study
from weather.errors import InputError
from weather.models.architectures import build
from weather.models.inputs import Preprocessing
from weather.models.states import load_exactly, read_state, state_digest
from weather.runs import ranks
from weather.runs.files import FORMAT_VERSION, DamagedFile, Row, atomic, check_version, digest, plain


@dataclass(frozen=True)
class Card:
    arch: str
    classes: Sequence[str]
    preprocessing: Preprocessing
    head: str = "linear"
    channel_means: Sequence[float] | None = None  # of the training split: IG's mean reference, and the mean fill
    data_digest: str = ""
    test_images: Sequence[str] = ()  # the pixel digests of its test split
    training: Row = field(default_factory=dict)  # start, recipe, seed, history and selected epoch
    checksum: str = ""  # of the weights and the rest of this card, as saved

    def as_study(self, study: Study) -> Study:
        """`study`, with the settings under which this model was trained."""
        recipe, start = self.training["recipe"], f"{self.arch}={self.training['start']}"
        return replace(
            study, size=self.preprocessing.size, epochs=recipe["epochs"], batch=recipe["batch"], weights=(start,)
        )


def save_checkpoint(path: Path, model: nn.Module, card: Card) -> None:
    state = {key: value.cpu().contiguous() for key, value in model.state_dict().items()}
    record = {key: value for key, value in plain(asdict(card)).items() if key != "checksum"}
    record |= {"format_version": FORMAT_VERSION, "checksum": digest([record, state_digest(state)])}
    with atomic(path) as partial:
        partial.write_bytes(save(state, {"weather": json.dumps(record)}))


def load_checkpoint(
    path: Path, arch: str | None = None, class_names: Sequence[str] | None = None, **preprocessing: object
) -> tuple[nn.Module, Card]:
    """A checkpoint of ours; or, given `arch` and `class_names`, a torchvision state dict. In eval mode, on the CPU."""
    if not path.is_file():
        raise InputError(f"The checkpoint {path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    given = {name: value for name, value in preprocessing.items() if value is not None}
    if own := _read_own(path):
        state, card = own
        stored = {"arch": card.arch, "class_names": card.classes} | asdict(card.preprocessing)
        for name, value in (given | {"arch": arch, "class_names": class_names}).items():
            if value is not None and plain(value) != plain(stored[name]):
                option = f"--{name.replace('_', '-')}"
                raise InputError(f"{path} was trained with {name} {stored[name]}, not {value}. Leave out {option}.")
    elif arch and class_names:
        if len(set(class_names)) < len(class_names):
            raise InputError(f"--class-names names a class twice: {' '.join(class_names)}.")
        state, card = read_state(path), Card(arch, list(class_names), Preprocessing(**given))  # type: ignore[arg-type]
    else:
        read_state(path)
        raise InputError(
            f"{path} is a plain state dict. Give its architecture with --arch, "
            "and its classes, in the order of its outputs, with --class-names."
        )
    # Drawing weights only to replace them is most of the time of loading. Other architectures may need real tensors.
    with torch.random.fork_rng([]), torch.device("meta" if card.arch in BACKBONES else "cpu"):
        model = build(card.arch, len(card.classes), card.head)
    load_exactly(model, state, f"{path} does not fit a {card.arch} with {len(card.classes)} classes")
    return model.eval(), card


def saved_cards(section: Path) -> dict[Path, Card]:
    """Every model that a section's folder holds, from earlier commands too."""
    return {path: read_card(path) for path in ranks.on_first(lambda: sorted(section.glob("models/*.safetensors")))}


def record_path(checkpoint: Path, card: Card, kind: str) -> Path:
    """For what is computed from a model. The checksum keeps one that was fitted again from inheriting old records."""
    return checkpoint.parents[1] / kind / f"{checkpoint.stem}-{card.checksum[:8]}.npz"


def read_card(path: Path) -> Card:
    """The weights are read too, so that a damaged checkpoint is found before any result rests on it."""
    if own := _read_own(path):
        return own[1]
    raise DamagedFile(path, "it has no description")


def _read_own(path: Path) -> tuple[dict[str, torch.Tensor], Card] | None:
    if path.suffix != ".safetensors":
        return None
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("weather")
        if text is None:
            return None
        record, state = json.loads(text), load_file(path)
        version, checksum = record.pop("format_version"), record.pop("checksum")
    except (SafetensorError, ValueError, KeyError) as error:
        raise DamagedFile(path, error) from error
    check_version(version, path)
    if checksum != digest([record, state_digest(state)]):
        raise DamagedFile(path, "its checksum does not match")
    return state, Card(**record | {"preprocessing": Preprocessing(**record["preprocessing"]), "checksum": checksum})
