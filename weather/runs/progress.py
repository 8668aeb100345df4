"""Progress bars, which show whenever the `weather` logger reports at level INFO."""

import logging
import sys

from tqdm import tqdm

from weather.runs import ranks

logger = logging.getLogger(__name__)


def progress(title: str, total: int, noun: str, done: int = 0) -> tqdm:
    """A bar with a time estimate, for work that lasts. In a log file it is redrawn rarely."""
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=noun,
        disable=ranks.rank() > 0 or total < 2 or not logger.isEnabledFor(logging.INFO),
        mininterval=0.2 if sys.stderr.isatty() else 15,
        maxinterval=60,
        delay=1,
        smoothing=0,
        leave=False,
    )
