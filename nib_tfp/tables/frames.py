"""The types of the columns of a user's DataFrame or array."""

import numpy as np
import pandas as pd

from nib_tfp.tables import dates
from nib_tfp.tables.columns import values_of

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty", "timedelta64")
_DATES = ("datetime64", "datetime", "date")


def typed(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns numbers and dates as float64 and all else as text, with the dates' formats in `attrs`."""
    found, formats = {}, dict[str, str]()
    for name, cells in rows.items():
        kind = pd.api.types.infer_dtype(cells, skipna=True)
        forms = [dates.ISO] if kind in _DATES else dates.formats_of(cells.dropna()) if kind == "string" else []
        if len(forms) > 1:
            raise ValueError(
                f"The dates in column {name!r} can be read with the day or the month first. Convert them with "
                "pd.to_datetime."
            )
        if kind == "complex":
            raise ValueError(f"Complex data not supported, as in column {name!r}. Pass its real and imaginary parts.")
        if forms:
            formats[name] = forms[0]
        column = {"name": name, "kind": "date" if forms else "number" if kind in _NUMBERS else "category"}
        values = values_of(cells, column | {"format": formats.get(name), "origin": 0})
        found[name] = pd.Series(values, dtype=object if column["kind"] == "category" else np.float64)
    frame = pd.DataFrame(found)
    frame.attrs["dates"] = formats
    return frame
