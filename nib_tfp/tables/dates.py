"""Dates as days since 1970."""

import warnings
from typing import Any

import numpy as np

ISO = "ISO8601"
_SHORT_DATE, _SHORT_YEARS = r"\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d", ["%m/%d/%y", "%d/%m/%y", "%d.%m.%y"]


def formats_of(cells: Any) -> list[str]:
    """Returns the formats that read most of these texts as dates, and at least 90%: one for each way to read them."""
    import pandas as pd

    texts = pd.Series(pd.unique(cells[cells != ""]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        guesses = [pd.tseries.api.guess_datetime_format(text, first) for text in texts[:3] for first in (False, True)]
    # A date that starts with its year never has the day before the month.
    forms = [guess for guess in guesses if guess and "%Y" in guess and not guess.startswith(("%Y-%d", "%Y/%d"))]
    forms = [ISO, *forms] if forms else _SHORT_YEARS * bool(texts[:3].str.fullmatch(_SHORT_DATE).any())
    readings = {form: days(texts, form) for form in dict.fromkeys(forms)}
    read = {form: np.isfinite(values).mean() for form, values in readings.items()}
    best = [form for form in reversed(readings) if read[form] >= max(0.9, *read.values())]
    return list({readings[form].tobytes(): form for form in best}.values())


def days(cells: Any, form: str) -> np.ndarray:
    """Returns NaN for a cell that is neither a date nor a text in this format, or in ISO 8601."""
    import pandas as pd

    own, iso = (pd.to_datetime(cells, format=each, errors="coerce", utc=True) for each in (form, ISO))
    return ((own.fillna(iso) - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)
