"""Dates as days since 1970."""

import warnings
from typing import Any

import numpy as np

ISO = "ISO8601"
#: pandas guesses no format with a short year. A spreadsheet's "Apr-24" is a month.
_SHORT_DATE = r"\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d|(\d\d?-)?[A-Za-z]{3}-\d\d"
_SHORT_YEARS = ["%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y", "%b-%y"]


def formats_of(cells: Any) -> list[str]:
    """Returns the formats that read most of these texts as dates, and at least 90%: one for each way to read them."""
    import pandas as pd

    texts = pd.Series(pd.unique(cells[cells != ""]))
    some = texts.sample(min(8, len(texts)), random_state=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        guesses = [pd.tseries.api.guess_datetime_format(text, first) for text in some for first in (False, True)]
    # A date that starts with its year never has the day before the month.
    forms = [guess for guess in guesses if guess and "%Y" in guess and not guess.startswith(("%Y-%d", "%Y/%d"))]
    forms = [ISO, *forms] if forms else _SHORT_YEARS * bool(some.str.fullmatch(_SHORT_DATE).any())
    readings = {form: days(texts, form) for form in dict.fromkeys(forms)}
    read = {form: np.isfinite(values).mean() for form, values in readings.items()}
    best = [form for form in reversed(readings) if read[form] >= max(0.9, *read.values())]
    # The first of each month over several years is likelier than the first days of each January.
    monthly = [form for form in best if np.ptp(readings[form]) > 366 and _are_firsts(readings[form])]
    best = monthly if len(best) > 1 and monthly else best
    return list({readings[form].tobytes(): form for form in best}.values())


def _are_firsts(values: np.ndarray) -> bool:
    found = values.astype("int64").astype("datetime64[D]")
    return bool(np.all(found == found.astype("datetime64[M]")))


def days(cells: Any, form: str) -> np.ndarray:
    """Returns NaN for a cell that is neither a date nor a text in this format, or in ISO 8601."""
    import pandas as pd

    own, iso = (pd.to_datetime(cells, format=each, errors="coerce", utc=True) for each in (form, ISO))
    return ((own.fillna(iso) - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)
