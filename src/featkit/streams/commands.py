"""Child processes that never outlive featkit, even if it is killed."""

import contextlib
import io
import os
import select
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, Self

from featkit.errors import DataError, JobError
from featkit.streams.names import from_bytes, to_bytes

_STDERR_BYTES = 600
_STDERR_LINES = 4


class CommandFailed(DataError):
    pass


def shell(command: str) -> list[bytes]:
    # Children are not in the terminal's foreground, where touching it would stop them for good.
    return [b"/bin/sh", b"-c", b"trap '' TTIN TTOU; " + to_bytes(command)]


def describe_status(status: int) -> str:
    if not status:
        return "stopped"
    if status > 0:
        return f"exited with status {status}"
    return f"was stopped by signal {-status} ({signal.strsignal(-status)})"


class _Pipe(io.RawIOBase):
    """Gives up when the job stops: a child under `timeout` leaves our group and keeps it open."""

    def __init__(self, descriptor: int, stopped: Callable[[], bool]) -> None:
        self._descriptor, self._stopped, self._poll = descriptor, stopped, select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._poll.poll(200):
            if self._stopped():
                raise DataError("the job has stopped")
        return os.readv(self._descriptor, [buffer])


class Commands:
    """Starts children in one process group, which ends with the `with` block or with featkit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._guard: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.stop(kill=failure is not None)

    def start(self, arguments: Sequence[bytes], **streams: Any) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._stopped:
                raise DataError("the job has stopped")
            if self._guard is None:
                # The group's leader waits on a pipe from this process. If the pipe closes
                # without a word, as it does after SIGKILL, the leader kills its group.
                self._guard = subprocess.Popen(
                    shell("read word || kill -9 0"),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    process_group=0,
                )
            group = self._guard.pid
            # Python's own descriptors close by themselves. Inherited ones stay, for `<(...)`.
            return subprocess.Popen(arguments, process_group=group, close_fds=False, **streams)

    def stop(self, *, kill: bool) -> None:
        with self._lock:
            self._stopped = True
            guard, self._guard = self._guard, None
        if guard:
            if kill:
                os.killpg(guard.pid, signal.SIGKILL)
            guard.communicate(None if kill else b"done\n")

    @contextlib.contextmanager
    def output_of(
        self,
        arguments: Sequence[bytes],
        label: str,
        *,
        keep_stdin: bool = False,
        strict: bool = False,
    ) -> Iterator[IO[bytes]]:
        """The command's standard output. If the command fails, that is the error that is raised,
        even where its reader has already tripped over what it wrote. If `strict`, anything on its
        standard error is a failure too."""
        with tempfile.TemporaryFile() as errors:
            stdin = None if keep_stdin and not os.isatty(0) else subprocess.DEVNULL
            child = self.start(arguments, stdin=stdin, stdout=subprocess.PIPE, stderr=errors)
            assert child.stdout
            try:
                with child.stdout:
                    yield io.BufferedReader(_Pipe(child.stdout.fileno(), lambda: self._stopped))
            except DataError as error:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    # Closing the pipe is what causes SIGPIPE, so that is no failure of its own.
                    if child.wait(1) not in (0, -signal.SIGPIPE, 128 + signal.SIGPIPE):
                        raise _failure(label, child.returncode, errors) from None
                error.message += _last_words(errors)  # In `a | b`, only b's status is seen.
                raise
            else:
                if child.wait() or (strict and os.fstat(errors.fileno()).st_size):
                    raise _failure(label, child.returncode, errors)
            finally:
                child.kill()
                child.wait()


def _last_words(errors: IO[bytes]) -> str:
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - _STDERR_BYTES))
    lines = [line.strip() for line in from_bytes(errors.read()).splitlines() if line.strip()]
    return "".join(f"\n  | {line}" for line in lines[-_STDERR_LINES:])


def _failure(label: str, status: int, errors: IO[bytes]) -> DataError:
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return JobError(f"{label} was killed", "The machine may be out of memory.")
    message = f"{label} {describe_status(status)}{_last_words(errors)}"
    return CommandFailed(message, "Run it by hand to see more.")
