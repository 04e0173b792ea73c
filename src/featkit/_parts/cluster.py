"""Make parts on the workers of a Dask cluster, which share the file system with this process."""

import contextlib
import logging
import os
import pickle
import uuid
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import featkit
from featkit._corpus.utterances import UtteranceList, in_chunks
from featkit._errors import DataError, FeatkitError, JobError
from featkit._parts.maker import PartMaker, PartProgress, WorkerAnswer
from featkit._parts.plan import Part

_log = logging.getLogger(__name__)

_RETRIES = 2  # after an error that is the machine's. Dask itself replaces a worker that dies.
_SECONDS_TO_CONNECT = 15


def on_cluster(
    address: str, job: PartMaker, parts: Sequence[Part], jobs: int, progress: PartProgress
) -> Generator[tuple[int, WorkerAnswer], None, None]:
    """Each part's number and its answer, as they come."""
    from distributed import as_completed

    topic, futures = f"featkit-{uuid.uuid4().hex}", {}
    with _quiet("distributed.client"), _connect(address) as client:
        if not client.nthreads():
            _log.info("the scheduler at %s has no workers yet; waiting for them", address)
        client.subscribe_topic(topic, lambda event: progress(*event[1]))
        for part in parts:
            task = pickle.dumps((job, part, jobs, topic))  # Or Dask would search it.
            settings = {"key": f"{topic}-{part.number}", "retries": _RETRIES}
            futures[client.submit(make_part, featkit.__version__, task, **settings)] = part
        for future in as_completed(futures, loop=client.loop):
            answer = _outcome(future, part := futures.pop(future))
            future.release()  # Or Dask would make the part again once its worker has gone.
            progress(part.number, len(part.utterances))
            yield part.number, answer


@contextlib.contextmanager
def _quiet(name: str) -> Iterator[None]:
    """Dask logs a traceback for a scheduler that has gone, which is then reported as an error."""
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _connect(address: str) -> Any:
    from distributed import Client

    try:
        return Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise DataError(
            f"cannot reach a Dask scheduler at {address}: {error}",
            "Give the address that `dask scheduler` prints, such as tcp://10.0.0.1:8786.",
        ) from None


def _outcome(future: Any, part: Part) -> WorkerAnswer:
    again = "The parts that are done stay done: run the same command again."
    try:
        result = future.result()
    except FeatkitError:
        raise
    except CancelledError:
        raise DataError(f"the scheduler gave up part {part.number}, or has gone", again) from None
    except Exception as error:  # Whatever a worker raised, or the scheduler's word that some died.
        cause = f"{type(error).__name__}: {error}"
        raise DataError(f"part {part.number} failed on the cluster: {cause}", again) from None
    if isinstance(result, FeatkitError):
        raise result
    return result  # type: ignore[no-any-return]


def make_part(version: str, pickled: bytes) -> WorkerAnswer | FeatkitError:
    """On a worker. An error that another try would meet again is returned, and not raised."""
    from distributed import get_worker

    if version != featkit.__version__:
        return DataError(f"a worker has featkit {featkit.__version__}, and this run {version}")
    (job, part, jobs, topic), worker = pickle.loads(pickled), get_worker()
    state = worker.state.tasks[worker.get_current_task()]

    def check() -> None:
        # Dask cannot stop a running task, and a later run may be at work in the folder by now.
        if state.state == "cancelled":
            raise JobError("the run has ended")

    if not os.path.isdir(job.files.path):
        cause = f"the worker at {worker.address} does not see {job.files.path}"
        return DataError(cause, "All machines must have the files under the same paths.")
    if os.getcwd() != (folder := job.files.working_folder):
        moved = [x._replace(source=x.source.anchored_at(folder)) for x in part.utterances]
        part = part._replace(utterances=UtteranceList(in_chunks(moved)))
    try:
        answer: WorkerAnswer = job.make_alone(
            part, jobs, lambda *x: worker.log_event(topic, x), check
        )
    except JobError:
        raise
    except FeatkitError as error:
        return error
    return answer
