"""The card.json that describes an export and vouches for its files."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from nib_tfp.storage import atomic

#: An export gets the lowest version that describes it.
FORMAT, FORMAT_VERSION = "nib_tfp export", 2
CARD = "card.json"


def read_card(path: str | Path) -> dict[str, Any]:
    """Returns the card of the export in directory `path`: its settings, data, capacities and scores.

    >>> read_card("saved_models/vae_2bit")["format_version"]
    1
    """
    file = Path(path).expanduser() / CARD
    if not file.is_file():
        remedy = "Open it with nib_tfp.decompress" if str(path).endswith(".nib") else "Pass the exported directory"
        raise FileNotFoundError(f"{path} is not a nib_tfp export: it has no {CARD}. {remedy}.")
    try:
        card = json.loads(file.read_text(encoding="utf-8"))
    except ValueError:
        card = None
    if not (isinstance(card, dict) and card.get("format") == FORMAT and isinstance(card.get("format_version"), int)):
        raise ValueError(f"{file} is damaged, or is not the card of a nib_tfp export. Restore it, or export again.")
    if card["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {card['format_version']}, and this nib_tfp reads up to {FORMAT_VERSION}. "
            "Upgrade nib_tfp."
        )
    if not isinstance(card.get("files"), dict):
        raise ValueError(f"{file} is damaged: it lists no files. Restore it, or export again.")
    return card


def write_card(folder: Path, entries: dict[str, Any]) -> None:
    """Writes the card, with a checksum of each file that is in `folder` now."""
    files = {
        file.relative_to(folder).as_posix(): _checksum(file) for file in sorted(folder.rglob("*")) if file.is_file()
    }
    card = {"format": FORMAT, "format_version": FORMAT_VERSION, **entries, "files": files}
    (folder / CARD).write_text(json.dumps(plain(card), indent=2) + "\n", encoding="utf-8")


def verify(folder: Path, card: dict[str, Any], name: str) -> Path:
    """Returns the path of the export's file `name`, if that is as it was written."""
    file = folder / name
    if not file.is_file() or _checksum(file) != card["files"].get(name):
        raise ValueError(f"{file} is missing or damaged: it does not match {CARD}. Restore it, or export again.")
    return file


def check_replaceable(path: Path, overwrite: bool) -> dict[str, Any] | None:
    """Returns the card of the export that is at `path`, if any, and raises an error if that may not be replaced."""
    if not path.exists() or atomic.is_empty(path):
        return None
    try:
        card = read_card(path)
    except (ValueError, OSError):
        raise FileExistsError(
            f"{path} exists and is not an export that this version can read, so it is never replaced. "
            "Choose another path, or remove it yourself."
        ) from None
    if not overwrite:
        raise FileExistsError(f"{path} holds an export already. Pass overwrite=True, or choose another path.")
    return card


def plain(value: Any) -> Any:
    """Returns `value` as strict JSON allows it: NumPy's numbers as Python's, and infinity as "inf"."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
