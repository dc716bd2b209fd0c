"""The process group over MPI: start-up, collectives and failure handling.

Every collective begins with a checked barrier, in which the ranks all-reduce a hash of the call to
detect a mismatch. A rank that has failed or is exiting enters the barrier too, with a message that
says so. Whatever has gone wrong, no rank waits for ever, and all of them learn the cause.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import importlib.util
import itertools
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from nnc.backends import threads
from nnc.backends.distributed import launchers, watchdog
from nnc.backends.distributed.group import ProcessGroup
from nnc.core.dtypes import Array
from nnc.core.errors import Error, ParameterError, RankError

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")

# The largest message. This bounds MPI's own buffers, and keeps counts within 32 bits.
MESSAGE_BYTES = 4 << 20
_TIMEOUT, _DEFAULT_TIMEOUT = "NNC_MPI_TIMEOUT", "1800"
# A short wait spins, since MPI makes progress only while it is polled. A long one sleeps.
_SPIN_SECONDS, _SLEEP_SECONDS = 0.05, 0.0005


class _BarrierMessage(NamedTuple):
    facts: Sequence[str]
    failure: str | None = None
    is_exiting: bool = False


class MpiGroup(ProcessGroup):
    def __init__(self, timeout: float) -> None:
        from mpi4py import MPI

        self.lock = threading.RLock()
        """Held throughout a collective, so that those of two threads cannot interleave."""
        self.is_idle = False
        """True while this rank has no samples. It joins each sum, but contributes zeros."""
        self._mpi, self._timeout, self._process = MPI, timeout, os.getpid()
        self._propagated: BaseException | None = None
        self._exit_reason: str | None = None
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.has_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        # Private communicators keep our messages apart from the user's. Asynchronous sums get
        # their own, since they may start at different points between barriers on each rank.
        self._foreground, self._background = self._communicator(), self._communicator()
        atexit.register(self._announce_exit)
        self._share_host()

    def checked_barrier(self, *facts: str) -> None:
        self._barrier(_BarrierMessage(facts))

    def all_gather(self, purpose: str, value: T) -> list[T]:
        with self.lock:
            self.checked_barrier(purpose)
            return self._foreground.allgather(value)

    def sum(
        self, purpose: str, array: Array, source: int | None = None, target: int | None = None
    ) -> None:
        """All-reduces a dense float array in place.

        With a `source`, it broadcasts that rank's array instead. With a `target`, it reduces to
        that rank, and the others get zeros.
        """
        with self.lock:
            self.checked_barrier(f"{purpose} of {array.dtype} {list(array.shape)}")
            if source is not None:
                self.broadcast(array, source)
                return
            if self.is_idle:
                array[...] = 0
            for chunk in chunks(array):
                if target is None:
                    self.wait(self._foreground.Iallreduce(self._mpi.IN_PLACE, chunk))
                elif target == self.rank:
                    self.wait(self._foreground.Ireduce(self._mpi.IN_PLACE, chunk, root=target))
                else:
                    self.wait(self._foreground.Ireduce(chunk, None, root=target))
                    chunk[...] = 0

    def broadcast(self, array: Array, source: int = 0) -> None:
        """Broadcasts a dense array. A checked barrier must have confirmed its size first."""
        for chunk in chunks(array.reshape(-1).view(np.uint8)):
            self.wait(self._foreground.Ibcast(chunk, source))

    def start_all_reduce(self, chunk: Array) -> MPI.Request:
        """Starts an asynchronous all-reduce. All ranks must start theirs in the same order."""
        return self._background.Iallreduce(self._mpi.IN_PLACE, chunk)

    def wait(self, request: MPI.Request, ignores_timeout: bool = False) -> None:
        started = time.monotonic()
        try:
            while not request.Test():
                waited = time.monotonic() - started
                if waited > self._timeout and not ignores_timeout:
                    raise RankError(
                        f"rank {self.rank} has waited for the others for {self._timeout:g} s, "
                        f"which is the limit that {_TIMEOUT} sets"
                    )
                os.sched_yield() if waited < _SPIN_SECONDS else time.sleep(_SLEEP_SECONDS)
        except BaseException as error:
            # MPI cannot cancel a collective, and may still write to memory that we would free.
            print(f"nnc: {_describe(error)}", file=sys.stderr)
            abort_job()
            raise

    @contextlib.contextmanager
    def propagating_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if error is not self._propagated:
                with contextlib.suppress(RankError):
                    self._barrier(_BarrierMessage((), failure=_describe(error)))
                self._propagated = error
            raise

    def was_propagated(self, error: BaseException) -> bool:
        return error is self._propagated

    def _barrier(self, message: _BarrierMessage) -> None:
        if os.getpid() != self._process:
            raise RankError("a process that a rank has forked is no part of its job")
        digest = hashlib.blake2b(repr(message).encode(), digest_size=7).digest()
        # One MAX reduction gives the largest hash and the negated smallest, which cancel if equal.
        extremes = np.array([1, -1], np.int64) * int.from_bytes(digest)
        with self.lock:
            if not (reason := self._exit_reason):
                mpi = self._mpi
                request = self._foreground.Iallreduce(mpi.IN_PLACE, extremes, mpi.MAX)
                self.wait(request, ignores_timeout=message.is_exiting)
                if extremes.sum() == 0:
                    return
                messages = self._foreground.allgather(message)
                reason = _explain_mismatch(messages)
                if any(each.is_exiting for each in messages):
                    self._exit_reason = reason
            self._propagated = RankError(reason)
            raise self._propagated

    def _announce_exit(self) -> None:
        if not self._mpi.Is_finalized():
            with contextlib.suppress(RankError):
                self._barrier(_BarrierMessage((), is_exiting=True))

    def _communicator(self) -> MPI.Intracomm:
        communicator, request = self._mpi.COMM_WORLD.Idup()
        self.wait(request)
        return communicator

    def _share_host(self) -> None:
        """Finds the local rank, and divides cores among the ranks of a host that share them.

        A launcher may have bound each rank to cores of its own, or left them to share all.
        """
        host = self._mpi.Get_processor_name()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        places = self.all_gather("its start", (host, cores))
        self.local_rank = sum(other == host for other, _ in places[: self.rank])
        threads.share_cores(sum(other == host and bool(cores & theirs) for other, theirs in places))


_group: MpiGroup | None = None
_start_lock = threading.Lock()


def mpi_group() -> MpiGroup:
    """Returns the MPI group. The first call starts MPI, and waits for all ranks."""
    global _group
    with _start_lock:
        _group = _group or _start(launchers.announced_size())
        return _group


def abort_job() -> None:
    """Terminates every rank at once."""
    if _group and _group.size == 1:
        return
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        print(f"nnc: rank {mpi.COMM_WORLD.rank} ends the job", file=sys.stderr)
        _flush()
        mpi.COMM_WORLD.Abort(1)
    elif (
        not mpi
        and os.environ.keys() & {"PMI_SIZE", "PMI_PORT"}
        and importlib.util.find_spec("mpi4py")
    ):
        # The others may be waiting to start MPI, and until then MPICH's launcher ignores exit
        # statuses. It does react to a process that is killed by a signal.
        _flush()
        signal.raise_signal(signal.SIGKILL)


def chunks(array: Array) -> list[Array]:
    """Splits a dense array into views that each fit in a message."""
    assert array.flags.c_contiguous
    flat, length = array.reshape(-1), MESSAGE_BYTES // array.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


def _start(size: int | None) -> MpiGroup:
    """Starts MPI, and checks it against the `size` that the launcher has announced, if any."""
    timeout = _timeout()
    processes = f"{size} processes" if size else f"the processes ({launchers.evidence()})"
    remedy = (
        "use the mpiexec of the library that mpi4py loads, or give srun an --mpi that it speaks"
    )
    if launchers.speaks_only_pmix() and "mpi4py.MPI" not in sys.modules and _lacks_pmix():
        raise RankError(
            f"this is one of {processes} that a launcher started by PMIx, but mpi4py loads an "
            f"MPICH that was built without PMIx: {remedy}"
        )
    try:
        with watchdog.watching(timeout):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RankError(
            f"this is one of {processes} that a launcher started, but they cannot work "
            f"together without mpi4py and an MPI library: pip install mpi4py mpich ({error})"
        ) from None
    count = MPI.COMM_WORLD.size
    # A library that does not speak the launcher's protocol makes each process a job of its own.
    # MPICH shows that by leaving APPNUM unset.
    is_connected = count > 1 or (
        launchers.least_size() == 1 and MPI.COMM_WORLD.Get_attr(MPI.APPNUM) is not None
    )
    if count != size if size else not is_connected:
        started = processes if size else f"this process ({launchers.evidence()})"
        found = count if size else "1 and has not heard from it"
        raise RankError(f"the launcher started {started}, but MPI counts {found}: {remedy}")
    return MpiGroup(timeout)


def _lacks_pmix() -> bool:
    """Returns True for an MPICH without PMIx, such as pip's, which would abort at start-up."""
    code = "from mpi4py import MPI; print(MPI.Get_library_version())"
    unstarted = os.environ | {"MPI4PY_RC_INITIALIZE": "0"}
    version = subprocess.run(
        [sys.executable, "-c", code], env=unstarted, capture_output=True
    ).stdout
    return b"MPICH configure:" in version and b"pmix" not in version.lower()


def _timeout() -> float:
    text = os.environ.get(_TIMEOUT) or _DEFAULT_TIMEOUT
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return min(float(text), 1e9)
    raise ParameterError(f"{_TIMEOUT} must be a number of seconds above 0, found {text!r}")


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    time.sleep(0.2)  # on an abort, the launcher drops output that it has not yet forwarded


def _describe(error: BaseException) -> str:
    if isinstance(error, Error):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _explain_mismatch(messages: Sequence[_BarrierMessage]) -> str:
    for rank, message in enumerate(messages):
        if message.failure is not None:
            return f"rank {rank}: {message.failure}"
    for rank, message in enumerate(messages):
        if message.is_exiting:
            purpose = next(each.facts[0] for each in messages if not each.is_exiting)
            return f"rank {rank} has exited, but others wait for it to join {purpose}"
    ours = messages[0].facts
    return next(
        f"the ranks differ: rank 0 has {first}, but rank {rank} has {other}"
        for rank, message in enumerate(messages)
        for first, other in itertools.zip_longest(ours, message.facts, fillvalue="nothing more")
        if first != other
    )
