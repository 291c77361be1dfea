"""User-facing errors. Each message names the cause and the remedy, and is shown without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_COMPARED_LENGTH = 200  # difflib takes quadratic time in the length of a name


class S2LError(Exception):
    """An error in the input or the environment, as opposed to a bug."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of a traceback."""
        return [f"Error: {self}"]


class RunLockedError(S2LError):
    """Another live process is training the same run."""


class RunInterruptedError(S2LError):
    """A run stopped on a signal, after saving its checkpoint."""


def find_closest_name(name: object, valid_names: Iterable[str]) -> str | None:
    """Return the entry of `valid_names` most similar to `name`, ignoring case, or None if none is similar."""
    by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = get_close_matches(str(name).lower()[:MAX_COMPARED_LENGTH], by_lowercase, n=1)
    return by_lowercase[matches[0]] if matches else None


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> S2LError:
    """Build the error for a `name` that is not in `valid_names`.

    Args:
        kind: what the name denotes, such as "scale".
        name: the value that the user gave.
        valid_names: the accepted values.

    Returns:
        An error that suggests the closest valid name, or lists all of them if none is close.
    """
    choices = list(dict.fromkeys(valid_names))
    if closest := find_closest_name(name, choices):
        return S2LError(f"Unknown {kind} {name!r}. Did you mean {closest!r}?")
    return S2LError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")


def check_name(kind: str, name: object, valid_names: Iterable[str]) -> None:
    """Raise the error of `make_unknown_name_error` unless `name` is in `valid_names`."""
    choices = list(valid_names)
    if name not in choices:
        raise make_unknown_name_error(kind, name, choices)
