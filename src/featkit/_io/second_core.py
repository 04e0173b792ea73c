"""`map_on_second_core`: a pure function over a long stream, in a child process that works ahead.

Threads cannot share work that is all Python, such as parsing a manifest. `multiprocessing` would
either fork a program that has threads, or run the user's script again. So the child is a new Python
that imports only the function's module.
"""

import contextlib
import gc
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from featkit._errors import DataError
from featkit._io.processes import ChildProcesses

Item = TypeVar("Item")
Result = TypeVar("Result")

_ITEMS_IN_A_BATCH = 8
_CHILD_PROGRAM = f"""import json, sys
sys.path[:] = json.loads(sys.argv[1])
from featkit._jit.startup import import_numpy
import_numpy()
from {__name__} import serve
serve()"""


def map_on_second_core(
    function: Callable[[Item], Result], items: Iterable[Item], children: ChildProcesses
) -> Iterator[tuple[Item, Result]]:
    """Yield each item with its result, in order. The function and all values must pickle.

    Until the child has started, and if it ever fails, this process does the work. So the results,
    and any error from `function` or from `items`, are just those of a plain loop.
    """
    batches = _in_batches(items)
    with _started_child(function, children) as child:
        sent: list[Item] = []
        try:
            for batch in batches:
                done, results = sent, child.receive() if sent else None
                sent = batch if child.send(batch) else []
                yield from zip(done, results or map(function, done), strict=True)
                if not sent:
                    yield from zip(batch, map(function, batch), strict=True)
        except _StreamFailed as failure:
            yield from zip(sent, map(function, sent), strict=True)
            raise failure.error from None
        if sent:
            yield from zip(sent, child.receive() or map(function, sent), strict=True)


class _StreamFailed(Exception):
    """An error of the stream, which must wait for the items that came before it."""

    def __init__(self, error: DataError) -> None:
        self.error = error


def _in_batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    stream = iter(items)
    while True:
        batch: list[Item] = []
        try:
            batch += itertools.islice(stream, _ITEMS_IN_A_BATCH)  # It keeps those before an error.
        except DataError as error:
            yield batch
            raise _StreamFailed(error) from None
        if not batch:
            return
        yield batch


class _MappingChild:
    """Takes one batch at a time. It gets no other until it has answered, so neither side stalls."""

    def __init__(self, connection: Connection | None) -> None:
        self._connection = connection  # None once the child has failed
        self._is_ready = False

    def send(self, batch: list[Any]) -> bool:
        """Return whether the child has taken the batch."""
        if not self._is_ready and self._connection and self._connection.poll():
            self._is_ready = bool(self.receive())
        if not (self._is_ready and self._connection and batch):
            return False
        try:
            self._connection.send(batch)
        except OSError:
            self._connection = None
        return self._connection is not None

    def receive(self) -> Any:
        """Return the child's next answer, or None if it has failed."""
        assert self._connection
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            self._connection = None
            return None


@contextlib.contextmanager
def _started_child(
    function: Callable[[Any], object], children: ChildProcesses
) -> Iterator[_MappingChild]:
    command = [sys.executable, "-P", "-c", _CHILD_PROGRAM, json.dumps(sys.path, default=str)]
    with contextlib.ExitStack() as cleanup:
        connection: Connection | None
        try:
            connection, their_end = Pipe()
            cleanup.enter_context(connection)
            with their_end:
                connection.send(function)
                process = children.start(
                    list(map(os.fsencode, command)),
                    stdin=their_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
        except (DataError, OSError):
            connection = None
        else:
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
        yield _MappingChild(connection)


def serve() -> None:
    """Be the child, whose standard input is the connection. Any error simply ends it."""
    gc.set_threshold(100_000)  # Parsing makes many small objects, and hardly any cycles.
    connection = Connection(0)
    function = connection.recv()
    connection.send("ready")
    while True:
        connection.send(list(map(function, connection.recv())))
