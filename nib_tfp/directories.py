"""Writing a directory so that it appears whole or not at all."""

import contextlib
import ctypes
import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

_CURRENT_DIRECTORY, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE; macOS' RENAME_SWAP is 2 as well.


def lock(path: Path, purpose: str, timeout: float = -1) -> filelock.BaseFileLock:
    """Returns this machine's lock on `path`. It ends with the process that holds it, however that ends."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]
    return filelock.FileLock(Path(tempfile.gettempdir(), f"nib_tfp-{purpose}-{name}.lock"), timeout, mode=0o666)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields an empty directory that takes the place of `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging, aside = (path.with_name(f".{path.name}.{suffix}") for suffix in ("exporting", "replaced"))
    with lock(path, "export"):
        if aside.exists() and not path.exists():
            aside.rename(path)
        for leftover in (staging, aside):
            shutil.rmtree(leftover, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            for file in filter(Path.is_file, staging.rglob("*")):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            if not (path.exists() and _exchange(staging, path)):
                # Without an atomic swap, the earlier directory waits beside its place for an instant.
                if path.exists():
                    path.rename(aside)
                staging.rename(path)
                shutil.rmtree(aside, ignore_errors=True)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two directories in one step. Returns False where the system cannot."""
    library = ctypes.CDLL(None, use_errno=True) if os.name == "posix" else None
    old, new = os.fsencode(first), os.fsencode(second)
    if library is not None and hasattr(library, "renameat2"):
        status = library.renameat2(_CURRENT_DIRECTORY, old, _CURRENT_DIRECTORY, new, _EXCHANGE)
    elif library is not None and hasattr(library, "renamex_np"):
        status = library.renamex_np(old, new, _EXCHANGE)
    else:
        return False
    if status and (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code), str(second))
    return not status
