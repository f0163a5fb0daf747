"""How every command starts and ends."""

import argparse
import contextlib
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence


def execute(
    parser: argparse.ArgumentParser, body: Callable[[argparse.Namespace], object], argv: Sequence[str] | None
) -> None:
    """Runs `body` on the flags, and turns a fault in the user's input, or a stop, into one line."""
    flags = parse(parser, argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        import_quietly()
        body(flags)
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        parser.exit(1, f"error: {' '.join(str(error).split()) or type(error).__name__}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\nStopped. Run the same command to finish.\n")
    finally:
        signal.signal(signal.SIGTERM, earlier)


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Returns the flags. From here on, a console that lacks a character shows its code instead of ending the run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return parser.parse_args(argv)


def import_quietly() -> None:
    """Imports TensorFlow without the notices that it writes before any log level applies."""
    if "tensorflow" not in sys.modules:
        with _muted_stderr():
            importlib.import_module("tensorflow").config.list_physical_devices()
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    original = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
