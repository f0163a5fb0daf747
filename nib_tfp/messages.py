"""Pieces of one-line messages, and the cause behind another library's error."""

import errno
import os
import re
from pathlib import Path


def some(names: list[str]) -> str:
    """Returns the first few names."""
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def cause(error: BaseException) -> str:
    """Returns what another library's error says, short and on one line, without the arguments that Keras lists."""
    text = (getattr(error, "strerror", None) or str(error)).split("Arguments received by")[0]
    text = re.sub(r"\x1b\[\d+m|Exception encountered when calling .*", "", text)
    return " ".join(text.split())[:300].rstrip(".") or type(error).__name__


def raise_if_full(error: BaseException, folder: Path) -> None:
    """Says so if a full disk lies behind `error`, which HDF5, TensorFlow and Keras each report in their own way."""
    chain: list[BaseException] = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    if any(isinstance(link, DiskFull) for link in chain):
        raise next(link for link in chain if isinstance(link, DiskFull)) from None
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if any(getattr(link, "errno", None) == code or os.strerror(code) in str(link) for link in chain):
            raise DiskFull(code, f"The disk is full: {folder} could not be written ({os.strerror(code)})") from error


class DiskFull(OSError):
    """An error that names the disk."""
