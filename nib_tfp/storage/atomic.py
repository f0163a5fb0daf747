"""Writing a file or a directory so that it appears whole or not at all."""

import contextlib
import ctypes
import errno
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import filelock

from nib_tfp.messages import raise_if_full

_CURRENT_DIRECTORY, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE; macOS' RENAME_SWAP is 2 as well.
#: The start of the names of our own work inside a directory.
_INSIDE = ".nib_tfp."
#: Lists the files that a replacement removes. Once it exists, the new files are whole.
_OBSOLETE = f"{_INSIDE}obsolete"


def lock(path: Path, purpose: str, timeout: float = -1) -> filelock.BaseFileLock:
    """Returns this machine's lock on `path`. It ends with the process that holds it, however that ends."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]
    return filelock.FileLock(Path(tempfile.gettempdir(), f"nib_tfp-{purpose}-{name}.lock"), timeout, mode=0o666)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a new file that takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{_INSIDE}{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def workspace(path: Path, purpose: str) -> Path:
    """Returns a hidden place for work on `path`: beside it, or inside one that is mounted or cannot be moved."""
    is_fixed = os.path.ismount(path) or path == Path.cwd() or not os.access(path.parent, os.W_OK)
    return path / f"{_INSIDE}{purpose}" if path.is_dir() and is_fixed else path.with_name(f".{path.name}.{purpose}")


def is_empty(path: Path) -> bool:
    """Returns whether `path` is a directory that holds nothing of a user's."""
    return path.is_dir() and not _entries(path)


def _entries(path: Path) -> list[Path]:
    return [entry for entry in path.iterdir() if not entry.name.startswith(_INSIDE) and entry.name != "lost+found"]


def contents(path: Path) -> Iterator[Path]:
    """Yields the names of the files and links under `path`, without our own work there."""
    tops = _entries(path)
    found = (file for top in tops for file in itertools.chain([top], () if top.is_symlink() else top.rglob("*")))
    return (file.relative_to(path) for file in found if file.is_symlink() or file.is_file())


def recover(path: Path) -> None:
    """Finishes or undoes a replacement of `path` that was killed."""
    with lock(path, "export"):
        _recover(path)


@contextlib.contextmanager
def replacing(path: Path, commit: bool = True) -> Iterator[Path]:
    """Yields an empty directory that takes the place of `path` if `commit` holds and the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = workspace(path, "exporting")
    with lock(path, "export"):
        _recover(path)
        try:
            staging.mkdir()
            yield staging
            if commit:
                _flush(staging)
                if staging.parent == path or not _swap(staging, path):
                    _move_in(staging, path)
        except Exception as error:
            raise_if_full(error, staging.parent)
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _recover(path: Path) -> None:
    aside, incoming = path.with_name(f".{path.name}.replaced"), path / f"{_INSIDE}incoming"
    if aside.exists() and not path.exists():
        aside.rename(path)
    if (incoming / _OBSOLETE).exists():
        _finish_moving(incoming, path)
    for leftover in (workspace(path, "exporting"), aside, incoming):
        shutil.rmtree(leftover, ignore_errors=True)


def _flush(folder: Path) -> None:
    for file in (folder / name for name in contents(folder)):
        if not file.is_symlink() and os.access(file, os.W_OK):
            with file.open("rb+") as written:  # Windows flushes only what is open for writing.
                os.fsync(written.fileno())


def _swap(staging: Path, path: Path) -> bool:
    """Puts `staging` in the place of `path`. Returns False if that cannot move, as in a Docker image or at a mount."""
    aside = path.with_name(f".{path.name}.replaced")
    try:
        if path.exists() and _exchange(staging, path):
            return True
        if path.exists():  # Without an atomic swap, the earlier directory waits beside its place for an instant.
            path.rename(aside)
    except OSError as error:
        if error.errno in (errno.EXDEV, errno.EBUSY, errno.EACCES, errno.EPERM):
            return False
        raise
    try:
        staging.rename(path)
    finally:
        _recover(path)
    return True


def _move_in(staging: Path, path: Path) -> None:
    """Replaces `path` file by file, once all new files are on its disk. `recover` finishes that after a kill."""
    incoming = path / f"{_INSIDE}incoming"
    try:
        shutil.move(staging, incoming)
        _flush(incoming)
        obsolete = set(contents(path)) - set(contents(incoming))
        with writing(incoming / _OBSOLETE) as file:
            file.write(json.dumps([*map(str, obsolete)]).encode())
    except BaseException:
        shutil.rmtree(incoming, ignore_errors=True)
        raise
    _finish_moving(incoming, path)


def _finish_moving(incoming: Path, path: Path) -> None:
    obsolete = set(json.loads((incoming / _OBSOLETE).read_text()))
    for name in list(contents(path)):
        if str(name) in obsolete:
            (path / name).unlink()
    for name in list(contents(incoming)):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (incoming / name).replace(path / name)
    shutil.rmtree(incoming)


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
