"""State dicts: reading them, which never runs code from a file, and matching their keys with a model's."""

import hashlib
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from weather.errors import InputError
from weather.models.pickles import read_inert

logger = logging.getLogger(__name__)

State = dict[str, Tensor]

_USUAL_PLACES = ("state_dict", "model_state_dict", "model")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|averaged)", re.IGNORECASE)
_TRAINING_AID = re.compile(r"loss|criterion|metric|confusion|confmat|optim|sched|scaler|callbacks|rng", re.IGNORECASE)
_SCALES_THE_SIGNAL = re.compile(r"mean|std|temperature|scale|bias")
_SAVE_THE_STATE = "save the weights with torch.save(model.state_dict(), ...)"


def read_state(path: Path) -> State:
    """A state dict from safetensors or `torch.save`, alone or anywhere in a training checkpoint.

    The prefixes of `DataParallel` and `torch.compile` are dropped. Of weights and their moving average, it gives the
    weights.
    """
    states = dict(_states_in(_read(path), ""))
    if not states:
        raise InputError(
            f"{path} holds no state dict. A whole pickled model is not loaded, since that would run code from the "
            f"file: {_SAVE_THE_STATE}."
        )
    state = states[_choose_place(states, path)]
    state = {key.replace("_orig_mod.", ""): value for key, value in state.items() if key != "n_averaged"}
    while all(key.startswith("module.") for key in state):
        state = {key.removeprefix("module."): value for key, value in state.items()}
    return state


def _read(path: Path) -> object:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return read_inert(path)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
    except Exception as error:  # an unpickler raises nearly anything on a file that is not its own
        raise InputError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). A whole pickled model is not "
            f"loaded, since that would run code from the file: {_SAVE_THE_STATE}."
        ) from error


def _states_in(content: object, place: str) -> Iterator[tuple[str, State]]:
    """Each mapping of names to tensors, with the keys that lead to it."""
    if not isinstance(content, Mapping) or place.count("/") > 4:  # a pickled mapping may hold itself
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
    if any(value.ndim > 1 for value in tensors.values()):
        yield place.lstrip("/"), tensors
    for key, value in named.items():
        if not _TRAINING_AID.search(key):
            yield from _states_in(value, f"{place}/{key}")


def _choose_place(states: dict[str, State], path: Path) -> str:
    places = _without_averages(list(states))
    usual = [place for place in places if place.rpartition("/")[2] in _USUAL_PLACES]
    if usual:
        places = usual
    most = max(len(states[place]) for place in places)
    largest = [place for place in places if len(states[place]) == most]
    if not all(_same(states[largest[0]], states[other]) for other in largest[1:]):
        raise InputError(f"{path} holds several models, under {' and '.join(largest)}. Save the one that you mean.")
    return largest[0]


def _without_averages(names: list[str]) -> list[str]:
    """The places or prefixes that are no moving average; or all, if there is nothing else."""
    plain = [name for name in names if not _AVERAGE.search(name)]
    if plain and len(plain) < len(names):
        logger.warning("The file also holds averaged (EMA) weights, which are not used. To use them, save them alone.")
    return plain or names


def _same(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def load_exactly(model: nn.Module, state: State, problem: str) -> None:
    """Load `state` as `own_keys` reads it, or raise `problem` with what differs. The model may be on `meta`."""
    wanted = model.state_dict()
    state = own_keys(model, state)
    check_keys(wanted, state, problem)
    copies = {key: torch.empty_like(wanted[key], device="cpu").copy_(value) for key, value in state.items()}
    model.load_state_dict(copies, strict=False, assign=True)


def own_keys(model: nn.Module, state: State) -> State:
    """`state` under the model's own names, less what a wrapper kept beside the model for training.

    Anything else that the model lacks stays in, for `check_keys` to refuse.
    """
    wanted = model.state_dict()
    prefixes = _prefixes(wanted, state)
    chosen = _without_averages(prefixes)
    inside = _under(chosen[0], state)
    if not all(_same(inside, _under(other, state)) for other in chosen[1:]):
        places = " and ".join(repr(prefix) for prefix in chosen)
        raise InputError(f"The file holds several models, under {places}. Save the one that you mean.")

    others = tuple(prefix for prefix in prefixes if prefix and prefix != chosen[0])
    parts = {name for name, _ in model.named_children()}
    own = {}
    for key, value in state.items():
        name = key.removeprefix(chosen[0])
        if key.startswith(chosen[0]) and (name in wanted or name.partition(".")[0] in parts):
            own[name] = value
        elif not key.startswith(others) and _may_change_the_output(key, value):
            own[f"{key} (outside the model)" if key in wanted else key] = value
    return _rename_head(wanted, own)


def _prefixes(wanted: State, state: State) -> list[str]:
    """The prefixes under which `state` has the most of the model's keys."""
    possible = {""} | {
        key[: dot.end()] for key in state for dot in re.finditer(r"\.", key) if key[dot.end() :] in wanted
    }
    counts = {prefix: sum(prefix + key in state for key in wanted) for prefix in sorted(possible)}
    most = max(counts.values())
    return [prefix for prefix, count in counts.items() if count == most]


def _under(prefix: str, state: State) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _may_change_the_output(key: str, value: Tensor) -> bool:
    """Whether a tensor beside the model may be a layer or a normalisation, rather than a class weight or a count."""
    if _TRAINING_AID.search(key) or _AVERAGE.search(key) or not value.is_floating_point():
        return False
    return value.ndim > 1 or bool(_SCALES_THE_SIGNAL.search(key))


def _rename_head(wanted: State, state: State) -> State:
    """`fc.1.weight` is `fc.weight` after a dropout, which does nothing in eval mode."""
    missing = {key.rpartition(".")[0] for key in wanted if key not in state and not key.endswith("num_batches_tracked")}
    unexpected = {key.rpartition(".")[0] for key in state if key not in wanted}
    if len(missing) != 1 or len(unexpected) != 1:
        return state
    ours, theirs = missing.pop(), unexpected.pop()
    is_linear = f"{ours}.weight" in wanted and wanted[f"{ours}.weight"].ndim == 2
    if not is_linear or ours.partition(".")[0] != theirs.partition(".")[0]:
        return state
    logger.info("The file's %s is read as %s: any layer without weights beside it is taken for dropout.", theirs, ours)
    head = {f"{ours}.{key}": value for key, value in _under(f"{theirs}.", state).items()}
    return {key: value for key, value in state.items() if key in wanted} | head


def check_keys(wanted: State, state: State, problem: str) -> None:
    faults = {
        "missing": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [
            f"{key} is {list(state[key].shape)}, not {list(wanted[key].shape)}"
            for key in wanted
            if key in state and state[key].shape != wanted[key].shape
        ],
    }
    counted = [f"{len(keys)} {fault} ({'; '.join(keys[:2])})" for fault, keys in faults.items() if keys]
    if counted:
        raise InputError(f"{problem}. Keys: {', '.join(counted)}.")


def state_digest(state: Mapping[str, Tensor]) -> str:
    sha = hashlib.sha256()
    for key in sorted(state):
        sha.update(key.encode())
        sha.update(state[key].detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return sha.hexdigest()
