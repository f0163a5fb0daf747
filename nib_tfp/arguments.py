"""Checks of a user's arguments."""

import math
import numbers


def positive(name: str, value: object, infinite: bool = False) -> float:
    """Returns `value` as a float, or raises an error that names it."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if number > 0 and (infinite or math.isfinite(number)):
            return number
    raise ValueError(f"`{name}` must be a positive number{' or inf' * infinite}. Received: {name}={value!r}")


def count(name: str, value: object, least: int = 1) -> int:
    """Returns `value` as an int, or raises an error that names it."""
    if isinstance(value, numbers.Integral) and int(value) >= least:
        return int(value)
    raise ValueError(f"`{name}` must be a whole number, at least {least}. Received: {name}={value!r}")
