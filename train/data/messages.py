"""Pieces of one-line messages. They are apart from the library's, which would import Keras."""

from collections.abc import Iterable


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quotes the first few names.

    >>> listing(["a", "b", "c"], most=2)
    "'a', 'b' and 1 more"
    """
    quoted = [repr(str(name)[:60]) for name in names]
    more = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more or "none"


def cause(error: BaseException) -> str:
    """Returns what another library's error says, short and on one line."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:200].rstrip(".")
