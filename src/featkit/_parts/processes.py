"""Make parts in processes on this machine, which share neither the GIL nor an archive."""

import contextlib
import gc
import json
import logging
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from featkit._errors import FeatkitError, JobError
from featkit._io.processes import ChildProcesses, describe_status
from featkit._parts.maker import PartMaker, PartProgress, WorkerAnswer
from featkit._parts.plan import Part

_log = logging.getLogger(__name__)

# A new interpreter, since a fork is unsafe in a caller with threads. It finds this very featkit.
_START = f"""import json, sys
sys.path[:] = json.loads(sys.argv[1])
from featkit._jit.startup import import_numpy
import_numpy()
from {__name__} import serve
serve()"""


def threads_of_workers(jobs: int, parts: int) -> list[int]:
    """No more workers than make the rounds even, so that no last round leaves cores idle."""
    count = -(-parts // -(-parts // jobs))
    return [jobs // count + (i < jobs % count) for i in range(count)]


def in_processes(
    job: PartMaker, parts: Sequence[Part], jobs: int, most: int, progress: PartProgress
) -> Generator[tuple[int, WorkerAnswer], None, None]:
    """Each part's number and its answer, as they come from at most `most` workers."""
    waiting, busy, workers, said = deque(parts), dict[Any, Part](), dict[Any, Any](), set()
    command = sys.executable, "-P", "-c", _START, json.dumps(sys.path, default=str)

    def hand_out(line: Any) -> None:
        if waiting:
            busy[line] = waiting.popleft()
            with contextlib.suppress(ConnectionError):  # Reading will tell how it ended.
                line.send((job, busy[line], workers[line][1]))

    def clear_up() -> None:
        for line, (child, _) in workers.items():
            child.wait()
            if line in busy:
                job.files.clear_drafts(busy[line].number)

    with contextlib.ExitStack() as stack:
        stack.callback(clear_up)
        commands = stack.enter_context(ChildProcesses())
        for threads in threads_of_workers(jobs, min(most, len(parts))):
            ours, theirs = Pipe()
            with theirs:
                child = commands.start([*map(os.fsencode, command)], stdout=theirs.fileno())
                workers[stack.enter_context(ours)] = child, threads
        for line in workers:
            hand_out(line)
        while busy:
            for line in wait(busy, 0.2):  # In spells, so that no signal waits.
                match _receive(line, workers[line][0], part := busy[line]):
                    case BaseException() as error:
                        raise error
                    case logging.LogRecord(levelno=level, msg=message):
                        if message not in said:
                            _log.log(level, "%s", message)
                        said.add(message)
                    case int(done):
                        progress(part.number, done)
                    case answer:
                        progress(part.number, len(busy.pop(line).utterances))
                        hand_out(line)
                        yield part.number, answer


def _receive(line: Any, child: Any, part: Part) -> Any:
    try:
        return line.recv()
    except (EOFError, ConnectionError):
        why = "The machine may be out of memory. " if child.wait() == -signal.SIGKILL else ""
        raise JobError(
            f"the process that was making part {part.number} {describe_status(child.wait())}",
            why + "The parts that are done stay done.",
        ) from None


class _ParentConnection(logging.Handler):
    """A worker's way to the command, for any of its threads."""

    def __init__(self, connection: Any) -> None:
        super().__init__()
        self._connection, self._sending = connection, threading.Lock()

    def send(self, message: Any) -> None:
        with self._sending:
            self._connection.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            self.send(
                logging.makeLogRecord({"levelno": record.levelno, "msg": record.getMessage()})
            )


def serve() -> None:
    """In a worker, whose standard output is its connection."""
    gc.set_threshold(100_000)
    connection: Any = Connection(os.dup(1))
    os.dup2(2, 1)
    logging.getLogger("featkit").addHandler(line := _ParentConnection(connection))
    logging.getLogger("featkit").setLevel(logging.INFO)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job, part, threads = connection.recv()
            try:
                line.send(job.make_alone(part, threads, lambda _, done: line.send(done)))
            except (FeatkitError, OSError, MemoryError) as error:
                line.send(error)
    os._exit(0)  # Nothing is left to clean up, and the command is waiting.
