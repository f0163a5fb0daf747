"""Writes docs/api.md from the docstrings: python -m docs.make_reference"""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MODULES = ("", ".layers", ".capacity", ".distributions", ".metrics", ".tuning", ".certificates", ".free_energy")


def public_names() -> Iterator[tuple[str, Any]]:
    for module in (importlib.import_module(f"nib_tfp{suffix}") for suffix in _MODULES):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def _signature(function: Any) -> str:
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _markdown(docstring: str) -> str:
    text, _, example = inspect.cleandoc(docstring).partition(">>>")
    text = re.sub(r"^    ([*\w, ]+): ", r"- `\1`: ", text.replace("Args:\n", ""), flags=re.M)
    return re.sub(r"^ {8}", "  ", text, flags=re.M).strip() + (f"\n\n```pycon\n>>>{example}\n```" if example else "")


def _one_line(member: Any) -> str:
    return " ".join(member.__doc__.split())


def reference() -> str:
    parts = ["# API reference", "Built from the docstrings by `python -m docs.make_reference`."]
    for name, value in public_names():
        is_class = inspect.isclass(value)
        parts += [
            f"## {name}",
            f"`{value.__name__}{_signature(value.__init__ if is_class else value)}`",
            _markdown(value.__doc__),
        ]
        members = vars(value).items() if is_class else ()
        lines = [
            f"- `.{key}{'' if isinstance(member, property) else _signature(member)}`: {_one_line(member)}"
            for key, member in members
            if not key.startswith("_")
            and (isinstance(member, property) or inspect.isfunction(member))
            and member.__doc__
            and f"def {key}(" in inspect.getsource(value)
        ]
        parts += ["\n".join(lines)] * bool(lines)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
