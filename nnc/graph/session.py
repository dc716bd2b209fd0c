"""The public session: the runs of a plan that share one state."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias

from nnc.backends.streams import Stream
from nnc.core.errors import DeviceError, Error, GraphError
from nnc.core.tensor import Tensor
from nnc.ir.states import State
from nnc.ir.tables import TensorsByName
from nnc.ir.values import Value
from nnc.runtime import states
from nnc.runtime.executor import Arguments, Executor

# Runs a plan's function, and returns its outputs followed by the states' new tensors.
Execute: TypeAlias = Callable[[Callable[[], Arguments], Stream | None], list[Tensor]]


class Session:
    """Owns the state of a graph between runs. `Plan.session` makes one.

    Sessions of one plan may run on several threads at once. The runs of one session take turns.
    """

    def __init__(self, executor: Executor, execute: Execute) -> None:
        self._executor, self._execute = executor, execute
        self._lock = threading.RLock()
        # Empty until the first run, whose inputs may give the states their sizes.
        self._tensors: dict[Value, Tensor] = {}
        self._is_torn = False

    @property
    def state(self) -> Mapping[str, Tensor]:
        """Each state by name. Looking one up makes a read-only copy on the host."""
        return TensorsByName(self._executor.source.states, self._read)

    def run(
        self, inputs: Mapping[str, Any] | None = None, *, stream: Stream | None = None
    ) -> dict[str, Tensor]:
        """Works as `Plan.run` does, and then moves the state on. A refused run changes nothing.

        On a stream, a run with state returns only when its work is done.
        """
        executor = self._executor
        arguments = executor.arguments(inputs, stream)
        if executor.states:
            with self._lock:
                results = self._advance(executor.on_device(arguments), stream)
        else:
            results = self._execute(lambda: arguments, stream)
        return dict(zip(executor.source.outputs, results, strict=False))

    def reset(self) -> None:
        """Go back to the initial state."""
        with self._lock:
            self._tensors, self._is_torn = {}, False

    def copy(self) -> Session:
        """A session that goes on from this one's state, independently of it."""
        twin = Session(self._executor, self._execute)
        with self._lock:
            self._require_whole()
            twin._tensors = {value: states.copied(each) for value, each in self._tensors.items()}
        return twin

    def _advance(self, inputs: Arguments, stream: Stream | None) -> list[Tensor]:
        self._require_whole()
        executor = self._executor
        tensors = self._tensors or executor.initial_state(inputs)
        # An append writes only behind the old contents, so only an overwrite can leave a mixture.
        self._is_torn = executor.overwrites_state
        try:
            results = self._execute(lambda: inputs | tensors, stream)
            if stream is not None:
                stream.synchronize()
        except Error as error:
            # The compiler has put all that can refuse a run before the first overwrite.
            self._is_torn &= isinstance(error, DeviceError)
            raise
        replaced = {
            s.state.value: results[s.output] for s in executor.states if s.output is not None
        }
        appended = dict(zip(reversed(executor.appends), reversed(results), strict=False))
        self._tensors, self._is_torn = tensors | appended | replaced, False
        return results

    def _read(self, state: State) -> Tensor:
        with self._lock:
            self._require_whole()
            tensors = self._tensors or self._executor.initial_state({})
            return tensors[state.value].copy("cpu").read_only()

    def _require_whole(self) -> None:
        if self._is_torn:
            raise GraphError(
                "a run was interrupted while it overwrote this session's state: call reset()"
            )

    def __copy__(self) -> Session:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Session:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise GraphError("a session belongs to its process: pickle the tensors of its state")

    def __repr__(self) -> str:
        return f"<session with {len(self.state)} states on {self._executor.device}>"
