"""Raw results on disk, so that a long series of runs resumes run by run."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nib_tfp.storage import atomic, cards


def digest(settings: dict[str, Any]) -> str:
    """Returns a short name that changes with any of the settings."""
    return hashlib.sha256(json.dumps(cards.plain(settings), sort_keys=True).encode()).hexdigest()[:12]


class Results:
    """A JSON file with a list of `{"settings": ..., "result": ...}`, which several processes can add to."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def get(self, settings: dict[str, Any], compute: Callable[[], Any]) -> Any:
        """Returns the stored result for `settings`, after computing and storing it if there is none."""
        settings = cards.plain(settings)
        for run in self.runs():
            if run["settings"] == settings:
                return run["result"]
        result = cards.plain(compute())
        with atomic.lock(self.path, "results"):
            lines = [json.dumps(run) for run in [*self.runs(), {"settings": settings, "result": result}]]
            with atomic.writing(self.path) as file:
                file.write(("[\n" + ",\n".join(lines) + "\n]\n").encode())
        return result

    def runs(self) -> list[dict[str, Any]]:
        return json.loads(self.path.read_text()) if self.path.exists() else []
