"""Have parts made by other processes: on this machine, or on a Dask cluster.

Either way, a worker is sent the `PartMaker` and one `Part` at a time. It writes the part's files
itself, and answers with the record. So no features pass between processes, and the workers share
neither the GIL nor an archive.

The local pool is our own, because a general one does too little. With loky 3.7, a worker outlives
a command that is killed, and would go on writing into a folder that the next run may be using. The
shell commands of a killed worker outlive it too, and the error does not say which task was lost.
Here, workers are started as `ChildProcesses`, which never outlive featkit, and each has a
connection that also carries its progress and its log.
"""

import contextlib
import gc
import json
import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import TYPE_CHECKING

from featkit._corpus.utterances import UtteranceList, in_chunks
from featkit._errors import DataError, FeatkitError, JobError
from featkit._io.processes import ChildProcesses, describe_status
from featkit._parts.maker import PartMaker, WorkerAnswer
from featkit._parts.plan import Part
from featkit._version import VERSION

if TYPE_CHECKING:
    from distributed import Client, Future

_log = logging.getLogger(__name__)

# Called with a part's number, and how many of its utterances are done.
ReportProgress = Callable[[int, int], None]
# The answers, in the order in which parts are finished. Closing the generator stops the workers.
WorkerAnswers = Generator[WorkerAnswer, None, None]


# Processes on this machine

# A worker is a new interpreter, since forking is unsafe in a caller that has threads. It is given
# our `sys.path`, so that it finds this very featkit.
_WORKER_PROGRAM = f"""import json, sys
sys.path[:] = json.loads(sys.argv[1])
from featkit._jit.startup import import_numpy
import_numpy()
from {__name__} import serve
serve()"""

_POLL_SECONDS = 0.2  # The command waits for no longer at a time, so that it notices signals.

# While it makes a part, a worker sends its log and counts of the utterances done. Then it sends
# its answer, or an error.
_Message = logging.LogRecord | int | WorkerAnswer | BaseException


@dataclass
class _LocalWorker:
    """The command's end of one worker process."""

    process: "subprocess.Popen[bytes]"
    connection: Connection
    threads: int
    part: Part | None = None  # the one that it is making

    def assign(self, maker: PartMaker, part: Part) -> None:
        self.part = part
        with contextlib.suppress(ConnectionError):  # `receive` will tell how the worker ended.
            self.connection.send((maker, part, self.threads))

    def receive(self) -> _Message:
        assert self.part
        try:
            message: _Message = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            guess = "The machine may be out of memory. " if status == -signal.SIGKILL else ""
            raise JobError(
                f"the process that was making part {self.part.number} {describe_status(status)}",
                f"{guess}The parts that are done stay done.",
            ) from None
        return message


def make_in_processes(
    maker: PartMaker,
    parts: Sequence[Part],
    threads: int,
    most_workers: int,
    report_progress: ReportProgress,
) -> WorkerAnswers:
    """Make the parts in up to `most_workers` processes, which have `threads` among them."""
    waiting = deque(parts)
    logged: set[str] = set()  # Every worker gives the same notes. The user gets each once.
    with _local_workers(maker, _share_threads(threads, min(most_workers, len(parts)))) as workers:
        for worker in workers:
            worker.assign(maker, waiting.popleft())
        while any(worker.part for worker in workers):
            for worker, part in _workers_with_messages(workers):
                match worker.receive():
                    case BaseException() as error:
                        raise error
                    case logging.LogRecord(levelno=level, msg=text):
                        if text not in logged:
                            logged.add(text)
                            _log.log(level, "%s", text)
                    case int(done):
                        report_progress(part.number, done)
                    case WorkerAnswer() as answer:
                        worker.part = None
                        report_progress(part.number, len(part.utterances))
                        if waiting:
                            worker.assign(maker, waiting.popleft())
                        yield answer


def _share_threads(threads: int, parts: int) -> list[int]:
    """The number of threads of each worker.

    There are no more workers than make the rounds even, so that no last round leaves cores idle.
    For example, 9 parts on 8 threads take two rounds, and so get 5 workers rather than 8.
    """
    rounds = math.ceil(parts / threads)
    worker_count = math.ceil(parts / rounds)
    each, spare = divmod(threads, worker_count)
    return [each + 1] * spare + [each] * (worker_count - spare)


@contextlib.contextmanager
def _local_workers(maker: PartMaker, thread_counts: Sequence[int]) -> Iterator[list[_LocalWorker]]:
    """Start the workers. They end with the block, and are killed if it fails."""
    command = [sys.executable, "-P", "-c", _WORKER_PROGRAM, json.dumps(sys.path, default=str)]
    arguments = [os.fsencode(word) for word in command]
    workers: list[_LocalWorker] = []
    try:
        with ChildProcesses() as children, contextlib.ExitStack() as connections:
            for threads in thread_counts:
                our_end, their_end = Pipe()
                connections.enter_context(our_end)
                with their_end:
                    process = children.start(arguments, stdout=their_end.fileno())
                workers.append(_LocalWorker(process, our_end, threads))
            yield workers
    finally:
        for worker in workers:
            worker.process.wait()
            if worker.part:
                maker.files.remove_drafts(worker.part.number)


def _workers_with_messages(workers: Sequence[_LocalWorker]) -> list[tuple[_LocalWorker, Part]]:
    """Wait briefly for the busy workers. Give those that have sent something, with their parts."""
    busy = [(worker, worker.part) for worker in workers if worker.part]
    ready = set(wait([worker.connection for worker, _ in busy], _POLL_SECONDS))
    return [(worker, part) for worker, part in busy if worker.connection in ready]


class _CommandConnection(logging.Handler):
    """A worker's way to send messages to the command, from any thread. It also forwards the log."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: _Message) -> None:
        with self._sending:
            self._connection.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        # The record's own arguments might not pickle.
        plain = logging.makeLogRecord({"levelno": record.levelno, "msg": record.getMessage()})
        with contextlib.suppress(OSError):
            self.send(plain)


def serve() -> None:
    """Be a local worker, until the command closes the connection that is our standard output."""
    gc.set_threshold(100_000)  # A job makes many small objects, and hardly any cycles.
    connection = Connection(os.dup(1))
    os.dup2(2, 1)  # Whatever a library prints must not get into the connection.
    command = _CommandConnection(connection)
    logger = logging.getLogger("featkit")
    logger.addHandler(command)
    logger.setLevel(logging.INFO)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            maker, part, threads = connection.recv()
            try:
                command.send(maker.make_in_worker(part, threads, report_done=command.send))
            except (FeatkitError, OSError, MemoryError) as error:
                command.send(error)
    os._exit(0)  # Nothing is left to clean up, and the command is waiting.


# A Dask cluster, whose workers share the file system with the command

_RETRIES = 2  # after an error that is the machine's. Dask itself replaces a worker that dies.
_SECONDS_TO_CONNECT = 15


def make_on_cluster(
    address: str,
    maker: PartMaker,
    parts: Sequence[Part],
    threads: int,
    report_progress: ReportProgress,
) -> WorkerAnswers:
    """Make each part in a task with `threads`, through the scheduler at `address`."""
    from distributed import as_completed

    def on_event(event: tuple[float, tuple[int, int]]) -> None:
        _, (number, done) = event
        report_progress(number, done)

    topic = f"featkit-{os.urandom(16).hex()}"  # for this run's tasks and their progress
    # Dask would log a traceback for a scheduler that has gone, which we report as an error.
    with _silenced("distributed.client"), _connect(address) as client:
        if not client.nthreads():
            _log.info("the scheduler at %s has no workers yet; waiting for them", address)
        client.subscribe_topic(topic, on_event)
        parts_by_future = {}
        for part in parts:
            # Dask would search all through arguments that are not pickled, for other futures.
            pickled = pickle.dumps((maker, part, threads, topic))
            key = f"{topic}-{part.number}"
            future = client.submit(make_part, VERSION, pickled, key=key, retries=_RETRIES)
            parts_by_future[future] = part
        for future in as_completed(parts_by_future, loop=client.loop):
            part = parts_by_future.pop(future)
            answer = _answer_of(future, part)
            future.release()  # Otherwise Dask would make the part again if its worker went away.
            report_progress(part.number, len(part.utterances))
            yield answer


@contextlib.contextmanager
def _silenced(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _connect(address: str) -> "Client":
    from distributed import Client

    try:
        return Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise DataError(
            f"cannot reach a Dask scheduler at {address}: {error}",
            "Give the address that `dask scheduler` prints, such as tcp://10.0.0.1:8786.",
        ) from None


def _answer_of(future: "Future", part: Part) -> WorkerAnswer:
    hint = "The parts that are done stay done: run the same command again."
    try:
        result: WorkerAnswer | FeatkitError = future.result()
    except FeatkitError:
        raise
    except CancelledError:
        raise DataError(f"the scheduler gave up part {part.number}, or has gone", hint) from None
    except Exception as error:  # whatever a worker raised, or the scheduler's word that some died
        cause = f"{type(error).__name__}: {error}"
        raise DataError(f"part {part.number} failed on the cluster: {cause}", hint) from None
    if isinstance(result, FeatkitError):
        raise result
    return result


def make_part(version: str, pickled: bytes) -> WorkerAnswer | FeatkitError:
    """The task that a Dask worker runs.

    Dask tries again after an exception. So an error that another try would only meet again is
    returned instead of raised. A `JobError` is the machine's, and is raised.
    """
    from distributed import get_worker

    if version != VERSION:
        return DataError(f"a worker has featkit {VERSION}, and this run {version}")
    arguments: tuple[PartMaker, Part, int, str] = pickle.loads(pickled)
    maker, part, threads, topic = arguments
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def report_done(done: int) -> None:
        worker.log_event(topic, (part.number, done))

    def raise_if_cancelled() -> None:
        # Dask cannot stop a running task, and a later run may be at work in the folder by now.
        if task.state == "cancelled":
            raise JobError("the run has ended")

    if not os.path.isdir(maker.files.folder):
        cause = f"the worker at {worker.address} does not see {maker.files.folder}"
        return DataError(cause, "All machines must have the files under the same paths.")
    if os.getcwd() != maker.files.working_folder:
        part = _anchored_at(maker.files.working_folder, part)
    try:
        return maker.make_in_worker(part, threads, report_done, after_batch=raise_if_cancelled)
    except JobError:
        raise
    except FeatkitError as error:
        return error


def _anchored_at(folder: str, part: Part) -> Part:
    """The part, with its relative paths and its commands starting from `folder`."""
    utterances = [x._replace(source=x.source.anchored_at(folder)) for x in part.utterances]
    return part._replace(utterances=UtteranceList(in_chunks(utterances)))
