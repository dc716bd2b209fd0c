"""File I/O that all formats share: clear errors, parallel reads and atomic writes.

An atomic write fills a temporary file beside the target, syncs it to disk and renames it over the
target. A crash therefore leaves either the old file or the new one, and never a part of one.
"""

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
from nnc.core.dtypes import DType
from nnc.core.errors import Error, FileError
from nnc.core.layout import Layout
from nnc.core.storage import host_array
from nnc.core.tensor import Tensor

Writer: TypeAlias = Callable[[Path], object]
_RANDOM_DIGITS = 12
# The size of a huge page. Threads with less to read would mostly wait for the same page fault.
_MIN_BYTES_PER_THREAD = 2**21
_LOCK_ATTEMPTS, _LOCK_PAUSE_SECONDS = 1000, 0.005
_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def attempt(action: str, path: Path) -> Iterator[None]:
    """Reports any failure as "path: cannot <action>: cause"."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # a damaged file makes libraries raise nearly any type
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise FileError(f"{path}: cannot {action}: {cause}") from None


def check_readable(path: Path) -> None:
    """Rejects pipes and devices, which could block, and Git LFS pointers, which look corrupt."""
    with attempt("read it", path):
        if path.exists() and not path.is_file():
            raise FileError(f"{path}: cannot read it: it is not a regular file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FileError(f"{path}: this is a Git LFS pointer: fetch it with `git lfs pull`")


def writable_bytes(tensor: Tensor) -> memoryview:
    """The memory of a dense CPU tensor. NumPy need not know its dtype."""
    layout = Layout((tensor.nbytes,), (1,), DType.UINT8)
    return host_array(tensor.address, layout, writable=True, owner=tensor).data


def read_tensor(tensor: Tensor, descriptor: int, offset: int) -> None:
    """Fills `tensor` from a file. Threads split a large read, since its page faults are slow."""
    target = writable_bytes(tensor)
    count = max(min(get_num_threads(), len(target) // _MIN_BYTES_PER_THREAD), 1)
    ends = [len(target) * part // count for part in range(count + 1)]
    done = ends[:-1]

    def read(part: int) -> None:
        while done[part] < ends[part + 1]:
            rest = target[done[part] : ends[part + 1]]
            if not (found := os.preadv(descriptor, [rest], offset + done[part])):
                raise EOFError("the file ends too soon")
            done[part] += found

    def try_read(part: int) -> None:
        with contextlib.suppress(OSError, EOFError):
            read(part)

    with contextlib.ExitStack() as threads:
        for part in range(1, count):
            with contextlib.suppress(RuntimeError):  # The system has no thread to spare.
                (thread := threading.Thread(target=try_read, args=[part])).start()
                threads.callback(thread.join)
        read(0)
    # Finish the part of any thread that did not start or failed, which also raises its error.
    for part in range(1, count):
        read(part)


def atomic_write(path: Path, write: Writer) -> None:
    """Replaces `path` atomically. `write` is called with the temporary path to write to."""
    with attempt("write it", path), _temporary_file(path, write) as temporary:
        temporary.replace(path)


def atomic_write_pair(
    index: Path, contents: Callable[[str], bytes], data: Path, write_data: Writer
) -> None:
    """Replaces two files, where `index` refers to `data` by name, so that they always match.

    `contents` returns the bytes of the index for a given name of the data. No single rename can
    replace two files. So all files are written first, the new data gets a second hard link under
    a temporary name, and three renames follow:

    1. The index is replaced by one that names the second link.
    2. The data is replaced.
    3. The index is replaced by one that names the data's usual name.

    After each rename, the index and the file that it names belong together. Writers hold a lock
    for the renames. One that times out on the lock does only the first, which is safe at any time,
    and so leaves an index that names the second link.
    """
    second_link = _temporary_path(data)
    interim_text, final_text = contents(second_link.name), contents(data.name)
    with (
        attempt("write it", index),
        _temporary_file(data, write_data) as new_data,
        _temporary_file(index, lambda path: path.write_bytes(interim_text)) as interim,
        _temporary_file(index, lambda path: path.write_bytes(final_text)) as final,
    ):
        try:
            _link_or_copy(new_data, second_link)
            with _write_lock(data) as is_locked:
                interim.replace(index)
                if is_locked:
                    new_data.replace(data)
                    final.replace(index)
        finally:
            # Remove the link unless the index names it. The files left on disk tell which renames
            # are done. A flag could not, since Ctrl-C may fall between a rename and setting it.
            if interim.exists() or not final.exists():
                second_link.unlink(missing_ok=True)


def is_same_file(file: BinaryIO, path: Path) -> bool:
    """Returns True if `path` still names `file`. An open file's inode is never reused."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


def remove_temporaries(target: Path) -> None:
    """Deletes the temporary files that killed writers of `target` left. None may be running."""
    pattern = _temporary_name(target, "[0-9a-f]" * _RANDOM_DIGITS, glob.escape)
    for temporary in target.parent.glob(pattern):
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _write_lock(target: Path) -> Iterator[bool]:
    """Locks out other writers of `target`. Yields False, without the lock, after a timeout."""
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
    """Returns False if the lock is held. A file system without locks gives True, so saves work."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextlib.contextmanager
def _temporary_file(target: Path, write: Writer) -> Iterator[Path]:
    """Writes and syncs a file beside `target`. It is removed on exit unless it was renamed."""
    if target.exists() and not target.is_file():
        raise FileError(f"{target}: cannot write it: it is not a regular file")
    temporary = _temporary_path(target)
    try:
        temporary.touch(exist_ok=False)
        mode = (target if target.exists() else temporary).stat().st_mode
        write(temporary)
        _fsync(temporary)
        temporary.chmod(mode)
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _temporary_path(target: Path) -> Path:
    return target.with_name(_temporary_name(target, os.urandom(_RANDOM_DIGITS // 2).hex()))


def _temporary_name(target: Path, digits: str, quote: Callable[[str], str] = str) -> str:
    return f"{quote(target.stem[:40])}.{digits}{quote(target.suffix)}"


def _link_or_copy(source: Path, name: Path) -> None:
    try:
        os.link(source, name)
    except OSError:  # FAT and some network file systems have no hard links
        import shutil

        shutil.copy(source, name)
        _fsync(name)


def _fsync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
