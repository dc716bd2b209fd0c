"""Failures of files as errors, and files that are written whole or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from nnc.backends.threads import get_num_threads
from nnc.core.errors import Error, FileError

Writer: TypeAlias = Callable[[Path], object]
_DRAFT_DIGITS = 12
# Reading this many bytes takes about five times as long as starting a thread.
_LEAST_SHARE = 2**20
_LOCK_ATTEMPTS, _LOCK_PAUSE_SECONDS = 1000, 0.005
_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def attempt(action: str, path: Path) -> Iterator[None]:
    """Report any failure as "path: cannot <action>: cause"."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # a damaged file makes libraries raise nearly any type
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise FileError(f"{path}: cannot {action}: {cause}") from None


def check_readable(path: Path) -> None:
    """Refuse what would block a reader, or mislead its message."""
    with attempt("read it", path):
        if path.exists() and not path.is_file():
            raise FileError(f"{path}: cannot read it: it is not a regular file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FileError(f"{path}: this is a Git LFS pointer: fetch it with `git lfs pull`")


def read_into(target: memoryview, descriptor: int, offset: int) -> None:
    """Fill `target` from a file. Threads share a large one, since fresh pages are slow to touch."""
    count = max(min(get_num_threads(), len(target) // _LEAST_SHARE), 1)
    ends = [len(target) * part // count for part in range(count + 1)]
    done = ends[:-1]

    def read(part: int) -> None:
        while done[part] < ends[part + 1]:
            rest = target[done[part] : ends[part + 1]]
            if not (found := os.preadv(descriptor, [rest], offset + done[part])):
                raise EOFError("the file ends too soon")
            done[part] += found

    def assist(part: int) -> None:
        with contextlib.suppress(OSError, EOFError):
            read(part)

    with contextlib.ExitStack() as helpers:
        for part in range(1, count):
            with contextlib.suppress(RuntimeError):  # no thread to be had
                (helper := threading.Thread(target=assist, args=[part])).start()
                helpers.callback(helper.join)
        read(0)
    for part in range(1, count):  # whatever a helper has left, or the reason for that
        read(part)


def write_whole(path: Path, write: Writer) -> None:
    """Replace `path` in one step by the file that `write` makes."""
    with attempt("write it", path), _draft(path, write) as draft:
        draft.replace(path)


def atomic_write_pair(
    index: Path, contents: Callable[[str], bytes], data: Path, write_data: Writer
) -> None:
    """Replace two files, of which `index` holds the name of `data` and `contents` makes it.

    No rename covers both. So the new index first names a second link to the new data, and goes
    back to the usual name once that holds the new data too. At every moment, the index and the
    file that it names belong together. All writing precedes the first rename.

    Writers take turns for these renames. One that is kept waiting does the first alone, which is
    safe at any time, and so leaves an index that names the second link.
    """
    spare = _unused_name(data)
    interim_text, final_text = contents(spare.name), contents(data.name)
    with (
        attempt("write it", index),
        _draft(data, write_data) as new_data,
        _draft(index, lambda path: path.write_bytes(interim_text)) as interim,
        _draft(index, lambda path: path.write_bytes(final_text)) as final,
    ):
        try:
            _link(new_data, spare)
            with _turn(data) as is_our_turn:
                interim.replace(index)
                if is_our_turn:
                    new_data.replace(data)
                    final.replace(index)
        finally:
            # Asked of the folder, since Ctrl-C can fall between a rename and any note of it.
            if interim.exists() or not final.exists():
                spare.unlink(missing_ok=True)


def is_same_file(file: BinaryIO, path: Path) -> bool:
    """Whether `path` still names an open file. No new file can take the number of an open one."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


def remove_drafts(target: Path) -> None:
    """Delete what killed writers of `target` left beside it. No writer may be at work."""
    for draft in target.parent.glob(_draft_name(target, "[0-9a-f]" * _DRAFT_DIGITS, glob.escape)):
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _turn(target: Path) -> Iterator[bool]:
    """Keep other writers of `target` out. Gives False if one of them does not finish in time."""
    path = target.with_name(f".{target.stem[:40]}.lock")
    for _ in range(_LOCK_ATTEMPTS):
        # Another user's lock file may be read-only, but NFS locks only what is open for writing.
        is_foreign = path.exists() and not os.access(path, os.W_OK)
        flags = os.O_CREAT | (os.O_RDONLY if is_foreign else os.O_RDWR)
        with open(os.open(path, flags, 0o666), "rb") as lock:
            # The previous holder removes the file, and a lock on a removed file keeps nobody out.
            if _try_lock(lock) and is_same_file(lock, path):
                try:
                    yield True
                finally:
                    with contextlib.suppress(OSError):
                        path.unlink()
                return
        time.sleep(_LOCK_PAUSE_SECONDS)
    yield False


def _try_lock(file: BinaryIO) -> bool:
    """A file system that has no locks counts as giving one, since saving must work there too."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextlib.contextmanager
def _draft(target: Path, write: Writer) -> Iterator[Path]:
    """A complete file on disk beside `target`, which is removed unless it gets renamed."""
    if target.exists() and not target.is_file():
        raise FileError(f"{target}: cannot write it: it is not a regular file")
    draft = _unused_name(target)
    try:
        draft.touch(exist_ok=False)
        mode = (target if target.exists() else draft).stat().st_mode
        write(draft)
        _flush(draft)
        draft.chmod(mode)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _unused_name(target: Path) -> Path:
    return target.with_name(_draft_name(target, os.urandom(_DRAFT_DIGITS // 2).hex()))


def _draft_name(target: Path, digits: str, quote: Callable[[str], str] = str) -> str:
    return f"{quote(target.stem[:40])}.{digits}{quote(target.suffix)}"


def _link(source: Path, name: Path) -> None:
    try:
        os.link(source, name)
    except OSError:  # FAT and some network file systems have no hard links
        import shutil

        shutil.copy(source, name)
        _flush(name)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
