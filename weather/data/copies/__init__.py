"""Edited copies and neighbouring frames: what `--grouping strict` adds to the paper's hash. No torch, no download.

sketch.py       what is kept of each image
candidates.py   which pairs are worth a look
alignment.py    whether a pair shows the same picture
names.py        what file names claim: a source photo, or a place in a sequence
drives.py       which of those sequences the pixels bear out, and their blocks
links.py        all the links of a data set, from which ../groups.py makes groups
"""

import os
from importlib import import_module


def _import_opencv_quietly() -> None:
    """OpenCV's loader adds to this variable, which every child process would inherit."""
    before = os.environ.get("LD_LIBRARY_PATH")
    import_module("cv2")
    if before is None:
        os.environ.pop("LD_LIBRARY_PATH", None)
    else:
        os.environ["LD_LIBRARY_PATH"] = before


_import_opencv_quietly()
