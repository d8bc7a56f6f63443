"""Errors that the CLI reports in one line, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_CAUSE_LENGTH = 400


class InputError(ValueError):
    """A file, option or value is unusable. The message is one line and names the cause."""


class WriteError(InputError, OSError):
    """An output could not be written, for example because the disk is full."""


class PreemptionError(Exception):
    """SIGTERM stopped the command after it had saved its completed work."""


# Failures of the input or the machine. Any other exception is a bug and keeps its traceback.
USER_ERRORS = (InputError, OSError)


def format_error(error: BaseException) -> str:
    """Return the message of `error` on one line."""
    return " ".join(str(error).splitlines()) or type(error).__name__


@contextmanager
def wrap_errors(
    subject: object,
    *error_types: type[BaseException],
    raise_as: type[InputError] = InputError,
) -> Iterator[None]:
    """Convert a library's exception to an `InputError`.

    Args:
        subject: The prefix of the message, usually a file path.
        *error_types: The exception types to convert. An `InputError` passes through unchanged.
        raise_as: The type of the new exception.

    Raises:
        InputError: If the block raises one of `error_types`.
    """
    try:
        yield
    except InputError:
        raise
    except error_types as error:
        cause = " ".join(format_error(error).split())
        raise raise_as(f"{subject}: {cause[:MAX_CAUSE_LENGTH]}") from error
