"""Progress bars and log messages. Both go to stderr, so that stdout holds only results."""

import logging
import sys
from typing import Any

from tqdm import tqdm


class _ProgressBarHandler(logging.Handler):
    """Write log records without corrupting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


logger = logging.getLogger("nla_jax")
logger.addHandler(_ProgressBarHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


def disable_progress() -> None:
    """Turn off progress bars and log messages, as every process but the main one does."""
    logger.disabled = True


def make_progress_bar(title: str, total: int | None, initial: int = 0, **options: Any) -> tqdm:
    """Create a progress bar. `options` are passed to `tqdm`."""
    # A log file gets an occasional line instead of an animation.
    interval_seconds = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=title,
        total=total,
        initial=initial,
        mininterval=interval_seconds,
        maxinterval=60,
        disable=logger.disabled,
        **options,
    )
