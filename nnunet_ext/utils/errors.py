"""The exception for errors that the user can correct, and a helper for its messages."""

from collections.abc import Iterable


class UserError(Exception):
    """An error that the user can correct. Commands print its message without a traceback.

    The message names the file or parameter, its value and the fix. The Python API raises the same error, so a message
    gives a command's flag in parentheses.
    """


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first ``max_count`` items and count the rest, as in ``a, b and 3 more``."""
    names = list(map(str, items))
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")
