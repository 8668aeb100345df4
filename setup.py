"""Builds the C++ extension. Everything else about the package is in pyproject.toml."""

import sys
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

# Fused multiply-add rounds differently, and a hash must not depend on the CPU that computed it.
if sys.platform == "win32":
    compile_args, link_args = ["/O2", "/fp:precise"], []
else:
    compile_args, link_args = ["-O3", "-ffp-contract=off", "-pthread"], ["-pthread"]

setup(
    ext_modules=[
        Pybind11Extension(
            "_weather_native",
            ["csrc/bindings.cpp"],
            depends=sorted(header.as_posix() for header in Path("csrc").glob("*.hpp")),
            cxx_std=17,
            extra_compile_args=compile_args,
            extra_link_args=link_args,
        )
    ]
)
