"""What ranks do together.

Every exchange opens with a meeting, at which each rank says what it has come for. A rank that has
failed or is exiting comes to say that. So whatever has gone wrong, no rank waits for ever, and all
of them know the cause.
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

# The most that one message holds. It bounds MPI's own buffers, and keeps counts within 32 bits.
MESSAGE_BYTES = 4 << 20
_TIMEOUT, _DEFAULT_TIMEOUT = "NNC_MPI_TIMEOUT", "1800"
# A short wait spins, since MPI only moves data while it is asked. A long one frees its core.
_SPIN_SECONDS, _NAP_SECONDS = 0.05, 0.0005


class _Statement(NamedTuple):
    facts: Sequence[str]
    failure: str | None = None
    leaves: bool = False


class MpiGroup(ProcessGroup):
    def __init__(self, timeout: float) -> None:
        from mpi4py import MPI

        self.lock = threading.RLock()
        """Held throughout an exchange, so that two threads cannot mix theirs up."""
        self.is_idle = False
        """Whether this rank only keeps the others company, and adds nothing to their sums."""
        self._mpi, self._timeout, self._process = MPI, timeout, os.getpid()
        self._shared: BaseException | None = None
        self._broken: str | None = None
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.has_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        # Our own, apart from the program's messages. Sums in flight must not get among meetings.
        self._meetings, self._background = self._communicator(), self._communicator()
        atexit.register(self._leave)
        self._divide_host()

    def checked_barrier(self, *facts: str) -> None:
        self._meet(_Statement(facts))

    def all_gather(self, purpose: str, value: T) -> list[T]:
        with self.lock:
            self.checked_barrier(purpose)
            return self._meetings.allgather(value)

    def sum(
        self, purpose: str, array: Array, source: int | None = None, target: int | None = None
    ) -> None:
        """Make a dense float array the sum of all ranks', or a copy of that of `source`.

        With a `target`, the other ranks get zeros.
        """
        with self.lock:
            self.checked_barrier(f"{purpose} of {array.dtype} {list(array.shape)}")
            if source is not None:
                self.broadcast(array, source)
                return
            if self.is_idle:
                array[...] = 0
            for piece in pieces(array):
                if target is None:
                    self.wait(self._meetings.Iallreduce(self._mpi.IN_PLACE, piece))
                elif target == self.rank:
                    self.wait(self._meetings.Ireduce(self._mpi.IN_PLACE, piece, root=target))
                else:
                    self.wait(self._meetings.Ireduce(piece, None, root=target))
                    piece[...] = 0

    def broadcast(self, array: Array, source: int = 0) -> None:
        """Copy a dense array from `source` to the others, which have met to agree on its size."""
        for piece in pieces(array.reshape(-1).view(np.uint8)):
            self.wait(self._meetings.Ibcast(piece, source))

    def start_sum(self, piece: Array) -> MPI.Request:
        """Begin to sum a piece in place. All ranks must begin the same ones in the same order."""
        return self._background.Iallreduce(self._mpi.IN_PLACE, piece)

    def wait(self, request: MPI.Request, is_patient: bool = False) -> None:
        started = time.monotonic()
        try:
            while not request.Test():
                waited = time.monotonic() - started
                if waited > self._timeout and not is_patient:
                    raise RankError(
                        f"rank {self.rank} has waited for the others for {self._timeout:g} s, "
                        f"which is the limit that {_TIMEOUT} sets"
                    )
                os.sched_yield() if waited < _SPIN_SECONDS else time.sleep(_NAP_SECONDS)
        except BaseException as error:
            # MPI cannot take back a collective, and may yet write to memory that we let go of.
            print(f"nnc: {_describe(error)}", file=sys.stderr)
            abort_job()
            raise

    @contextlib.contextmanager
    def propagating_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if error is not self._shared:
                with contextlib.suppress(RankError):
                    self._meet(_Statement((), failure=_describe(error)))
                self._shared = error
            raise

    def was_propagated(self, error: BaseException) -> bool:
        return error is self._shared

    def _meet(self, statement: _Statement) -> None:
        if os.getpid() != self._process:
            raise RankError("a process that a rank has forked is no part of its job")
        digest = hashlib.blake2b(repr(statement).encode(), digest_size=7).digest()
        # The largest of these and of their negatives show whether all are equal.
        extremes = np.array([1, -1], np.int64) * int.from_bytes(digest)
        with self.lock:
            if not (complaint := self._broken):
                mpi = self._mpi
                request = self._meetings.Iallreduce(mpi.IN_PLACE, extremes, mpi.MAX)
                self.wait(request, is_patient=statement.leaves)
                if extremes.sum() == 0:
                    return
                statements = self._meetings.allgather(statement)
                complaint = _complaint(statements)
                if any(each.leaves for each in statements):
                    self._broken = complaint
            self._shared = RankError(complaint)
            raise self._shared

    def _leave(self) -> None:
        if not self._mpi.Is_finalized():
            with contextlib.suppress(RankError):
                self._meet(_Statement((), leaves=True))

    def _communicator(self) -> MPI.Intracomm:
        communicator, request = self._mpi.COMM_WORLD.Idup()
        self.wait(request)
        return communicator

    def _divide_host(self) -> None:
        """A launcher may have bound each rank to cores of its own, or left them to share all."""
        host = self._mpi.Get_processor_name()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        places = self.all_gather("its start", (host, cores))
        self.local_rank = sum(other == host for other, _ in places[: self.rank])
        threads.share_cores(sum(other == host and bool(cores & theirs) for other, theirs in places))


_job: MpiGroup | None = None
_joining = threading.Lock()


def mpi_group() -> MpiGroup:
    """The job of a process that is one of several. The first call waits for all of them."""
    global _job
    with _joining:
        _job = _job or _start(launchers.announced_size())
        return _job


def abort_job() -> None:
    """End every rank, now."""
    if _job and _job.size == 1:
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
        # The others may be waiting to start MPI, and MPICH's launcher heeds no exit status yet.
        _flush()
        signal.raise_signal(signal.SIGKILL)


def pieces(array: Array) -> list[Array]:
    """Views of a dense array that each fit in a message."""
    assert array.flags.c_contiguous
    flat, length = array.reshape(-1), MESSAGE_BYTES // array.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


def _start(size: int | None) -> MpiGroup:
    """`size` is what the launcher has announced, if it has."""
    timeout = _timeout()
    processes = f"{size} processes" if size else f"the processes ({launchers.sign()})"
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
            f"together without mpi4py and an MPI library: pip install 'nnc-graph[mpi]' ({error})"
        ) from None
    count = MPI.COMM_WORLD.size
    # A library that does not speak the launcher's protocol makes each process a job of its own.
    # MPICH shows that by leaving APPNUM unset.
    is_connected = count > 1 or (
        launchers.least_size() == 1 and MPI.COMM_WORLD.Get_attr(MPI.APPNUM) is not None
    )
    if count != size if size else not is_connected:
        started = processes if size else f"this process ({launchers.sign()})"
        found = count if size else "1 and has not heard from it"
        raise RankError(f"the launcher started {started}, but MPI counts {found}: {remedy}")
    return MpiGroup(timeout)


def _lacks_pmix() -> bool:
    """Whether the library is an MPICH, such as pip's, that aborts at its start under PMIx."""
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
    time.sleep(0.2)  # the launcher drops what it has not yet passed on


def _describe(error: BaseException) -> str:
    if isinstance(error, Error):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _complaint(statements: Sequence[_Statement]) -> str:
    for rank, statement in enumerate(statements):
        if statement.failure is not None:
            return f"rank {rank}: {statement.failure}"
    for rank, statement in enumerate(statements):
        if statement.leaves:
            purpose = next(each.facts[0] for each in statements if not each.leaves)
            return f"rank {rank} has exited, but others wait for it to join {purpose}"
    ours = statements[0].facts
    return next(
        f"the ranks differ: rank 0 has {first}, but rank {rank} has {other}"
        for rank, statement in enumerate(statements)
        for first, other in itertools.zip_longest(ours, statement.facts, fillvalue="nothing more")
        if first != other
    )
