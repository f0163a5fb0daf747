"""Command-line flags, from the fields of a dataclass. Nothing slow is imported, so that help comes at once."""

import argparse
import dataclasses
import math
import re
from typing import Any, NoReturn, TypeVar

Settings = TypeVar("Settings")
REQUIRED = dataclasses.MISSING


class Parser(argparse.ArgumentParser):
    """A parser whose errors take one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def positive(text: str) -> float:
    if not 0 < _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def bits(text: str) -> float:
    if not _number(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a number of bits above 0, or inf for no noise, not {text!r}")
    return float(text)


def probability(text: str) -> float:
    if not 0 < _number(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number between 0 and 1, not {text!r}")
    return float(text)


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def whole(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to 2147483647, not {text!r}")
    return int(text)


def size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(|k|ki|m|mi)b?", text.strip().lower())
    units = {"": 1, "k": 1000, "ki": 1024, "m": 1000**2, "mi": 1024**2}
    if not found or (number := int(float(found[1]) * units[found[2]] + 1e-6)) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of bytes, such as 760, 2kB or 1.5MB, not {text!r}")
    return number


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


class JoinedSizes(argparse.Action):
    """Takes whole numbers with spaces or commas between them."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        try:
            setattr(namespace, self.dest, [count(part) for text in values for part in text.split(",")])
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def flag(
    default: Any, help: str, type: Any = None, group: str = "", recorded: bool | None = True, **options: Any
) -> Any:
    """Returns a field of a settings dataclass, which is also a flag. A subclass can give it another default.

    Flags of one `group` exclude each other, and those that are not `recorded` do not tell one run from another.
    With None they do so only when given. `options` are argparse's.
    """
    options |= {"action": "store_true"} if default is False else {"type": type} if type else {}
    return dataclasses.field(
        default=default, metadata={"options": {"help": help, **options}, "group": group, "recorded": recorded}
    )


def parser(command: str, description: str | None, kind: type) -> Parser:
    """Returns the parser of `python -m train.COMMAND`, with a flag for each field of the dataclass `kind`."""
    return add_flags(Parser(prog=f"python -m train.{command}", description=description), kind)


def add_flags(found: Parser, kind: type) -> Parser:
    groups: dict[str, Any] = {"": found}
    for field in dataclasses.fields(kind):
        about = _about(kind, field.name)
        options = dict(about["options"])
        if field.default not in (None, False, (), REQUIRED):
            options["help"] += f" (default: {field.default})"
        if about["group"] not in groups:
            groups[about["group"]] = found.add_mutually_exclusive_group()
        if options.pop("positional", False):
            found.add_argument(field.name, default=argparse.SUPPRESS, **options)
        else:
            name, required = f"--{field.name.replace('_', '-')}", field.default is REQUIRED
            groups[about["group"]].add_argument(name, default=argparse.SUPPRESS, required=required, **options)
    return found


def settings(kind: type[Settings], options: argparse.Namespace) -> Settings:
    """Returns the settings that the parsed flags give."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in vars(options).items() if name in names})


def recorded(values: Any) -> dict[str, Any]:
    """Returns the settings that tell one run from another."""
    rules = {name: _about(type(values), name)["recorded"] for name in vars(values)}
    return {name: value for name, value in vars(values).items() if rules[name] or (rules[name] is None and value)}


def _about(kind: type, name: str) -> Any:
    fields = (vars(base).get("__dataclass_fields__", {}).get(name) for base in kind.__mro__)
    if (about := next((field.metadata for field in fields if field and field.metadata), None)) is None:
        raise TypeError(f"{kind.__name__}.{name} is no flag. Write it as `{name}: ... = flags.flag(default, help)`.")
    return about
