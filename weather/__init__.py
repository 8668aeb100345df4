"""Find out whether a weather and lighting classifier can be trusted.

Public names load on first use, so that commands which need no torch do not wait for it.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

_MODULES = ("accelerate", "attribution", "masking", "sanity", "adversarial")
_HOMES = {
    "InputError": "errors",
    "audit_model": "api",
    "check_model": "api",
    "components": "data.hashing",
    "load": "classifier",
    "phash": "data.hashing",
    "read_image": "data.images",
}
__all__ = [*_MODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"weather.{name}")
    if name in _HOMES:
        return getattr(import_module(f"weather.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'weather' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
