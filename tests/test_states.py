"""Checkpoints as other tools save them."""

import argparse
import collections
import enum
import pathlib

import numpy as np
import pytest
import torch
from torch import nn

from weather.errors import InputError
from weather.models.states import load_exactly, read_state, state_digest


def network(seed=0):
    torch.manual_seed(seed)
    parts = {"conv": nn.Conv2d(3, 4, 3), "bn": nn.BatchNorm2d(4), "fc": nn.Linear(4, 3)}
    return nn.Sequential(collections.OrderedDict(parts))


WEIGHTS, AVERAGE = network(1).state_dict(), network(2).state_dict()


def under(prefix, state=WEIGHTS):
    return {prefix + key: value for key, value in state.items()}


def with_head(name):
    return {key.replace("fc.", f"{name}."): value for key, value in WEIGHTS.items()}


class HyperParameters(dict):
    pass


class Schedule(list):
    pass


class Stage(enum.Enum):
    FIT = 1


class Slotted:
    __slots__ = ("rate",)

    def __init__(self):
        self.rate = 0.1


def loaded(tmp_path, content):
    torch.save(content, tmp_path / "model.pt")
    model = network()
    load_exactly(model, read_state(tmp_path / "model.pt"), "No fit")
    return state_digest(model.state_dict())


OPTIONS = argparse.Namespace(out=pathlib.Path("runs"), device=torch.device("cpu"), dtype=torch.half)
ODDITIES = HyperParameters(a=Schedule([1]), b={Stage.FIT: Slotted()}, c=collections.deque([1]), d=np.eye(2), e=nn.ReLU)
OPTIMISER = {"state": {0: {"exp_avg": torch.ones(4, 4)}}, "param_groups": [{"lr": 0.1}]}
AIDS = {"ce.weight": torch.ones(3), "val_top1.tp": torch.zeros(3, 3).long(), "loss.cost": torch.ones(3, 3)}
FILES = {
    "timm": {"args": OPTIONS, "state_dict_ema": AVERAGE, "state_dict": WEIGHTS, "optimizer": OPTIMISER},
    "torchvision": {"model_ema": under("module.", AVERAGE), "model": WEIGHTS, "args": OPTIONS},
    "lightning": {
        "state_dict": under("net.") | under("ema.module.", AVERAGE) | AIDS,
        "hyper_parameters": ODDITIES,
    },
    "any key": {"best_f1": np.float64(0.8), "ema": AVERAGE, "net": WEIGHTS, "confusion": torch.eye(3)},
    "in a mapping of its own class": HyperParameters(weights=WEIGHTS),
    "beside an epoch": WEIGHTS | {"epoch": 3},
    "beside a loss": WEIGHTS | AIDS,
    "wrapped thrice": under("module.model._orig_mod."),
    "averaged alone": under("module.") | {"n_averaged": torch.tensor(9)},
    "one model under two names": under("model.") | under("backbone."),
    "dropout and a linear layer": with_head("fc.1"),
    "parameters": {key: nn.Parameter(value, requires_grad=False) for key, value in WEIGHTS.items()},
    "channels last": WEIGHTS | {"conv.weight": WEIGHTS["conv.weight"].to(memory_format=torch.channels_last)},
    "a view": WEIGHTS | {"fc.bias": torch.cat([torch.ones(2), WEIGHTS["fc.bias"]])[2:]},
}


@pytest.mark.parametrize("name", FILES)
def test_the_weights_are_found(tmp_path, name):
    assert loaded(tmp_path, FILES[name]) == state_digest(WEIGHTS)


REFUSED = {
    "a whole model": (network(), "state_dict"),
    "two models": ({"teacher": AVERAGE, "student": WEIGHTS}, "several models"),
    "two prefixes": (under("teacher.", AVERAGE) | under("student."), "several models"),
    "a head outside": (under("net.") | {"head.weight": torch.ones(3, 3)}, "head.weight"),
    "a head outside, of the same name": (under("net.") | {"fc.weight": torch.ones(3, 4)}, "unexpected"),
    "its own normalisation": (under("net.") | {"mean": torch.ones(3)}, "mean"),
    "a norm in the head": (with_head("fc.1") | {"fc.0.weight": torch.ones(4)}, "unexpected"),
    "a hidden layer": (with_head("fc.2") | {"fc.0.weight": torch.ones(4, 4)}, "unexpected"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_could_change_the_output_is_never_dropped(tmp_path, name):
    content, words = REFUSED[name]
    with pytest.raises(InputError, match=words):
        loaded(tmp_path, content)


def test_nothing_that_the_file_names_is_called(tmp_path):
    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    assert loaded(tmp_path, {"model": WEIGHTS, "extra": Touches()}) == state_digest(WEIGHTS)
    torch.save({"model": WEIGHTS, "extra": Touches()}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="run code"):
        read_state(tmp_path / "old.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_files_are_read_or_named(tmp_path):
    torch.save(WEIGHTS, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert state_digest(read_state(tmp_path / "old.pt")) == state_digest(WEIGHTS)
    torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "script.pt")
    with pytest.raises(InputError, match="TorchScript"):
        read_state(tmp_path / "script.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "script.pt").read_bytes()[:300])
    with pytest.raises(InputError, match="damaged"):
        read_state(tmp_path / "cut.pt")
