"""Make parts on the workers of a Dask cluster, which share the file system with this process."""

import contextlib
import functools
import importlib.util
import logging
import math
import os
import pickle
import shlex
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import featkit
from featkit._audio.sources import Kind
from featkit._commands.directory.making import Maker, PartProgress, account
from featkit._commands.directory.planning import Part
from featkit._commands.directory.records import Record
from featkit._commands.ledger import Ledger, Warnings
from featkit._commands.request import Request
from featkit._errors import DataError, FeatkitError, JobError, UsageError, needs_extra
from featkit._features.backends import Backend, choose
from featkit._features.options import FeatureOptions

_log = logging.getLogger(__name__)

_RETRIES = 2  # after an error that is the machine's. Dask itself replaces a worker that dies.
_SECONDS_TO_CONNECT = 15
_SECONDS_BETWEEN_REPORTS = 0.5


class _Task(NamedTuple):
    maker: Maker
    part: Part
    device: str
    backend: str
    skip_bad: int | str | None
    total: int | None
    working_folder: str
    topic: str


def check_installed() -> None:
    if not importlib.util.find_spec("distributed"):
        raise UsageError(needs_extra("--scheduler", "cluster"))


def make_on_cluster(
    address: str,
    maker: Maker,
    parts: Sequence[Part],
    request: Request,
    ledger: Ledger,
    progress: PartProgress,
) -> list[Record]:
    from distributed import as_completed

    topic, warnings, made = f"featkit-{uuid.uuid4().hex}", Warnings(), {}
    shared = request.device, request.backend, request.skip_bad, ledger.total, os.getcwd(), topic
    with _quiet("distributed.client"), _connect(address) as client:
        if not client.nthreads():
            _log.info("the scheduler at %s has no workers yet; waiting for them", address)
        client.subscribe_topic(topic, lambda event: progress(*event[1]))
        futures = {
            client.submit(
                make_part,
                featkit.__version__,
                pickle.dumps(_Task(maker, part, *shared)),  # Dask would search it for futures.
                key=f"featkit-{topic[-32:]}-{part.number}",
                retries=_RETRIES,
            ): part
            for part in parts
        }
        for future in as_completed(futures, loop=client.loop):
            part = futures[future]
            made[part.number], said = _outcome(future, part)
            for subject, message in said.items():
                warnings.once(subject, message)
            account(made[part.number], ledger)
            progress(part.number, len(part.utterances))
    return [made[part.number] for part in parts]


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


def _outcome(future: Any, part: Part) -> tuple[Record, dict[str, str]]:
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


def make_part(version: str, pickled: bytes) -> tuple[Record, dict[str, str]] | FeatkitError:
    """On a worker. An error that another try would meet again is returned, and not raised."""
    from distributed import get_worker

    if version != featkit.__version__:
        return DataError(f"a worker has featkit {featkit.__version__}, and this run {version}")
    task: _Task = pickle.loads(pickled)
    worker, last = get_worker(), time.monotonic()
    state = worker.state.tasks[worker.get_current_task()]

    def progress(number: int, done: int) -> None:
        nonlocal last
        # Dask cannot stop a running task, and a later run may be at work in the folder by now.
        if state.state == "cancelled":
            raise JobError("the run has ended")
        if time.monotonic() - last > _SECONDS_BETWEEN_REPORTS:
            last = time.monotonic()
            worker.log_event(task.topic, (number, done))

    if not os.path.isdir(task.maker.folder.path):
        cause = f"the worker at {worker.address} does not see {task.maker.folder.path}"
        return DataError(cause, "All machines must have the files under the same paths.")
    if os.getcwd() != task.working_folder:
        _anchor(task.part, task.working_folder)
    ledger, warnings = Ledger(task.skip_bad, None, verbose=False), Warnings()
    ledger.total = task.total
    try:
        backend = _backend(task.device, task.backend, task.maker.settings.features)
        return task.maker.make([task.part], backend, ledger, warnings, progress)[0], warnings.said
    except JobError:
        raise
    except FeatkitError as error:
        return error


def _anchor(part: Part, folder: str) -> None:
    """Make the sources mean here what they mean in `folder`. Other tasks share this process."""
    for source in {utterance.source for utterance in part.utterances}:
        if source.kind is Kind.COMMAND:
            source.name = f"cd {shlex.quote(folder)} || exit; {source.name}"
        else:
            source.name = os.path.join(folder, source.name)


@functools.lru_cache(maxsize=4)
def _backend(device: str, backend: str, options: FeatureOptions) -> Backend:
    """A worker lives long enough to repay starting a GPU."""
    return choose(device, backend, options, lambda: math.inf, 1)
