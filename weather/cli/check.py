"""`weather check`"""

import argparse
from pathlib import Path

from weather.api import check_and_report
from weather.cli.inputs import named_model
from weather.config import CheckConfig
from weather.data.sources import list_labelled
from weather.models.checkpoint import is_checkpoint
from weather.models.model import Model
from weather.models.opening import ModelOptions, open_model
from weather.runs.folder import default_out


def run(given: argparse.Namespace) -> None:
    config = CheckConfig(dict(given.require or []), given.wanted_accuracy or CheckConfig.wanted_accuracy)
    listing = list_labelled(given.data)
    model, other = _open_models(given)
    out = given.out or default_out(given.data, model.cached_as[0])
    results = check_and_report(model, listing, given.train, other, config, out, given.skip_bad, given.grouping)
    if results.verdict == "fail":
        raise SystemExit(1)


def _open_models(given: argparse.Namespace) -> tuple[Model, Model | None]:
    """--arch and its companions describe each model that is a plain state dict; if neither is, the first."""
    if not given.against:
        return named_model(given.model, given), None
    if _is_state_dict(given.against) and not _is_state_dict(given.model):
        other = named_model(given.against, given)
        return open_model(given.model, ModelOptions(), other.runtime), other
    model = named_model(given.model, given)
    if _is_state_dict(given.against):
        return model, named_model(given.against, given)
    return model, open_model(given.against, ModelOptions(), model.runtime)


def _is_state_dict(source: str) -> bool:
    return Path(source).is_file() and not is_checkpoint(Path(source))
