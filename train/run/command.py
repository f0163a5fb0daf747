"""How every command starts and ends."""

import argparse
import contextlib
import functools
import gc
import importlib
import io
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

from train.run import flags
from train.run.flags import Parser


def execute(
    parser: argparse.ArgumentParser, body: Callable[[argparse.Namespace], object], argv: Sequence[str] | None
) -> None:
    """Runs `body` on the flags, and turns a fault in the user's input, or a stop, into one line."""
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # A console that lacks a character shows its code, and the run goes on.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parser.parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # A search's chief, and workers that share a GPU, must not each take all of its memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # TensorFlow's own switch for repeatable results would make Keras turn XLA off.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        import_quietly()
        body(options)
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        parser.exit(1, f"error: {' '.join(str(error).split()) or type(error).__name__}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\nStopped. Run the same command to finish.\n")
    finally:
        signal.signal(signal.SIGTERM, earlier)


def for_job(
    name: str, description: str | None, settings: type, job: str
) -> tuple[Callable[[], Parser], Callable[..., None]]:
    """Returns the `parser` and `main` of a command. `job` is "module:class", imported once the flags are parsed."""
    parser = functools.partial(flags.parser, name, description, settings)

    def main(argv: Sequence[str] | None = None) -> None:
        execute(parser(), lambda options: pkgutil.resolve_name(job)(flags.settings(settings, options)).run(), argv)

    return parser, main


def import_quietly() -> None:
    """Imports TensorFlow without the notices that it writes before any log level applies."""
    if "tensorflow" not in sys.modules:
        gc.disable()  # An import makes no garbage, and each collection would search all of it again.
        try:
            with _muted_stderr():
                importlib.import_module("tensorflow").config.list_physical_devices()
        finally:
            gc.freeze()
            gc.enable()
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
