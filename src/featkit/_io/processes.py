"""The end of what a command writes to its standard error."""

import contextlib
import errno
import io
import logging
import math
import os
import re
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, Self

from featkit._errors import DataError, JobError, resource_limit_error
from featkit._io.specifiers import from_bytes, to_bytes

_log = logging.getLogger(__name__)
_WARNING = re.compile(rb"^(?:warning: |(?=WARNING \())(.*)", re.MULTILINE)  # ours, or Kaldi's
STAGE_FAILED = "in the pipeline, "  # starts the line that names a failed program of a pipeline
_STAGE_FAILED = re.compile(STAGE_FAILED.encode() + rb"`.*\n")
_COMPLAINT = re.compile("error|fail|invalid|unexpected|no such|cannot|not found|denied", re.I)
_BYTES, _LINES = 600, 4
_KEPT_BYTES = 2**13  # more than ffmpeg's banner
_PIPE_BYTES = 2**20  # the most that a pipe holds
_SECONDS_BETWEEN_LOOKS = 0.005


class StderrTail:
    """Whoever waits for the command must `listen`, or it would stall on a full pipe.

    It `relays` the warnings of one that sends a table, since they tell what that has left out.
    The lines before a failure early in a pipeline are kept too, or later programs would bury them.
    """

    def __init__(self, pipe: IO[bytes], *, relays: bool = False) -> None:
        self._relays, self._line = relays, b""
        self.descriptor, self.is_open, self._end = pipe.fileno(), True, b""
        self._before_failure = b""
        self._poll = select.poll()
        self._poll.register(self.descriptor, select.POLLIN)

    def listen(self, seconds: float = 0) -> None:
        for _, events in self._poll.poll(1000 * seconds) if self.is_open else ():
            is_hung_up = events == select.POLLHUP
            more = b"" if is_hung_up else os.read(self.descriptor, _PIPE_BYTES)
            heard = self._end + more
            if not self._before_failure and (failure := _STAGE_FAILED.search(heard)):
                self._before_failure = heard[: failure.end()][-_KEPT_BYTES:]
                heard = heard[failure.end() :]
            self._end, self.is_open = heard[-_KEPT_BYTES:], bool(more)
            if self._relays:
                lines, _, rest = (self._line + more).rpartition(b"\n")
                self._line = rest[:_BYTES]
                for warning in _WARNING.findall(lines):
                    _log.warning("%s", from_bytes(warning[:_BYTES]).rstrip())

    def wait_for_exit(self, child: "subprocess.Popen[bytes]", seconds: float | None = None) -> bool:
        """Whether it ends in time. A descendant may keep the pipe open for longer."""
        started = time.monotonic()

        def left() -> float | None:
            return None if seconds is None else max(0, started + seconds - time.monotonic())

        while self.is_open and child.poll() is None and left() != 0:
            self.listen(_SECONDS_BETWEEN_LOOKS)
        try:
            child.wait(left())
        except subprocess.TimeoutExpired:
            return False
        self.listen()
        return True

    def __str__(self) -> str:
        self.listen()
        lines = self._words_of_failed_stage() + _lines(self._end[-_BYTES:])[-_LINES:]
        return "".join(f"\n  | {line}" for line in lines)

    def _words_of_failed_stage(self) -> list[str]:
        """All stages share one pipe, so the last complaint is taken to be the failed one's, with
        the lines around it. The line that names the stage comes last."""
        lines = [line[:_BYTES] for line in _lines(self._before_failure)]
        words, naming = lines[:-1], lines[-1:]
        complaints = [number for number, line in enumerate(words) if _COMPLAINT.search(line)]
        stop = complaints[-1] + 2 if complaints else len(words)
        return words[:stop][-_LINES:] + naming


def _lines(words: bytes) -> list[str]:
    return [line.strip() for line in from_bytes(words).splitlines() if line.strip()]


# MERGED: Child processes that never outlive featkit, even if it is killed.


_GLANCE_SECONDS = 0.2
_SECONDS_TO_KILL = 5
# How shells and their programs say that the machine is at fault, and not the utterance.
_SHORTAGES = {
    errno.EAGAIN: "Cannot fork|can't fork|fork.*: Resource temporarily unavailable",
    errno.EMFILE: "Pipe call failed|Too many open files",
}

# A group's leader waits on a pipe from featkit. Unless it hears `done`, as it will not after
# SIGKILL, it kills its group. A descendant that has left the group, as `timeout` does, is found by
# a mark in its environment, where there is a /proc. One in another session is a daemon, such as
# ssh's shared connection, and is spared. The second pass gets what was forked during the first.
_GUARD = """
read word; [ "$word" = done ] && exit
session() { read stat < "$1/stat" && set -- ${stat##*) } && [ "$4" = "${ours:=$4}" ]; }
ours=; session /proc/$$ && for pass in 1 2; do
  for file in $(grep -lsF %s= /proc/[0-9]*/environ); do
    process=${file%%/*}; session $process && kill -9 ${process#/proc/}
  done
done
kill -9 0
"""


class CommandFailed(DataError):
    pass


def shell_arguments(command: str) -> list[bytes]:
    if "|" in command.replace("||", ""):
        from featkit._io.pipefail import with_checked_pipelines  # Most jobs have no pipe.

        command = with_checked_pipelines(command)
    # Children are not in the terminal's foreground, where touching it would stop them for good.
    return [b"/bin/sh", b"-c", b"trap '' TTIN TTOU; " + to_bytes(command)]


def describe_status(status: int) -> str:
    if not status:
        return "stopped"
    if status > 0:
        return f"exited with status {status}"
    return f"was stopped by signal {-status} ({signal.strsignal(-status)})"


class _ProcessGroup:
    """A process group that dies with featkit."""

    def __init__(self) -> None:
        self.has_failed = False  # What a failed command has left goes, even if it was skipped.
        # In the name and not the value, so that a featkit within a command keeps the outer mark.
        self._mark = f"FEATKIT_GROUP_{os.urandom(8).hex()}"
        self._guard = subprocess.Popen(
            shell_arguments(_GUARD % self._mark),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def start(self, arguments: Sequence[bytes], **streams: Any) -> "subprocess.Popen[bytes]":
        marked = os.environ | {self._mark: "1"}
        # Python's own descriptors close by themselves. Inherited ones stay, for `<(...)`.
        return subprocess.Popen(
            arguments, process_group=self._guard.pid, env=marked, close_fds=False, **streams
        )

    def end(self, *, kill: bool) -> None:
        if not (kill or self.has_failed):
            self._guard.communicate(b"done\n")
            return
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._guard.communicate(b"kill\n", _SECONDS_TO_KILL)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)  # A command may have ended the guard.
            self._guard.wait()


class _CommandOutput(io.RawIOBase):
    """A command's output. Only the time that is spent waiting for it counts against `limit`, and
    if it is a `stream`, only that since its last bytes."""

    def __init__(
        self,
        descriptor: int,
        words: StderrTail,
        killed: Callable[[], bool],
        limit: float,
        stream: bool,
    ) -> None:
        self._descriptor, self._killed, self._poll = descriptor, killed, select.poll()
        self._words = words
        for each in (descriptor, words.descriptor):
            self._poll.register(each, select.POLLIN)
        self._limit, self._stream, self._waited = limit, stream, 0.0
        self.is_overdue = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.wait_for(self._has_more)
        if self._stream:
            self._waited = 0
        return os.readv(self._descriptor, [buffer])

    def _has_more(self, seconds: float) -> bool:
        ready = dict(self._poll.poll(1000 * seconds))
        if self._words.descriptor in ready:
            self._words.listen()
            if not self._words.is_open:
                self._poll.unregister(self._words.descriptor)
        return self._descriptor in ready

    def wait_for(self, happens_within: Callable[[float], bool]) -> None:
        happened = happens_within(0)
        while not happened:
            self.is_overdue = self._waited >= self._limit
            if self._killed() or self.is_overdue:
                raise DataError("the job has stopped")
            started = time.monotonic()
            happened = happens_within(_GLANCE_SECONDS)
            # Any longer than was asked for, featkit itself was suspended.
            self._waited += min(time.monotonic() - started, _GLANCE_SECONDS)


class ChildProcesses:
    """Starts children, which a failed `with` block kills, as does the end of featkit.

    `timeout` is the seconds that a command whose output is read may keep featkit waiting.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self._limit = timeout or math.inf
        self._lock = threading.Lock()
        self._groups: dict[object, _ProcessGroup] = {}  # by their owners
        self._ended = self._killed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.stop(kill=failure is not None)

    def start(self, arguments: Sequence[bytes], **streams: Any) -> "subprocess.Popen[bytes]":
        return self._start(self, arguments, **streams)

    def _start(
        self, owner: object, arguments: Sequence[bytes], **streams: Any
    ) -> "subprocess.Popen[bytes]":
        with self._lock, _explaining_limits():
            if self._killed or (self._ended and owner is self):
                raise DataError("the job has stopped")
            if owner not in self._groups:
                self._groups[owner] = _ProcessGroup()
            return self._groups[owner].start(arguments, **streams)

    def stop(self, *, kill: bool) -> None:
        with self._lock:
            self._ended, self._killed = True, self._killed or kill
            groups, self._groups = self._groups, {}
        for group in groups.values():
            group.end(kill=kill)

    @contextlib.contextmanager
    def _owner(self) -> Iterator[object]:
        """A command gets a group of its own if it may have to be killed alone, or if the `with`
        block has ended, as it has for an open table."""
        owner = self if self._limit == math.inf and not self._ended else object()
        try:
            yield owner
        except BaseException:
            if group := self._groups.get(owner):
                group.has_failed = True
            raise
        finally:
            if owner is not self and (group := self._groups.pop(owner, None)):
                group.end(kill=False)

    @contextlib.contextmanager
    def output_of(
        self,
        arguments: Sequence[bytes],
        label: str,
        *,
        keep_stdin: bool = False,
        stream: bool = False,
    ) -> Iterator[IO[bytes]]:
        """The command's standard output. If the command fails, that is the error that is raised,
        even where its reader has already tripped over what it wrote. A `stream` may last as long as
        the job, so the time limit is only on its pauses."""
        with self._owner() as owner:
            stdin = None if keep_stdin and not os.isatty(0) else subprocess.DEVNULL
            child = self._start(
                owner, arguments, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE
            )
            assert child.stdout and child.stderr
            words = StderrTail(child.stderr, relays=stream)
            pipe = _CommandOutput(
                child.stdout.fileno(), words, lambda: self._killed, self._limit, stream
            )
            try:
                with child.stdout:
                    yield io.BufferedReader(pipe)
                if self._limit < math.inf:
                    pipe.wait_for(lambda seconds: words.wait_for_exit(child, seconds))
            except DataError as error:
                if pipe.is_overdue:
                    late = f"{'was silent' if stream else 'ran'} for more than {self._limit:g} s"
                    message = f"{label} {late}, the --command-timeout{words}"
                    raise CommandFailed(message, "Run it by hand, or raise the limit.") from None
                # Closing the pipe is what causes SIGPIPE, so that is no failure of its own.
                harmless = (0, -signal.SIGPIPE, 128 + signal.SIGPIPE)
                if words.wait_for_exit(child, 1) and child.returncode not in harmless:
                    raise _failure(label, child.returncode, str(words)) from None
                error.message += str(words)  # They may explain what it wrote.
                raise
            else:
                words.wait_for_exit(child)
                if child.returncode:
                    raise _failure(label, child.returncode, str(words))
            finally:
                child.kill()
                child.wait()
                child.stderr.close()


@contextlib.contextmanager
def _explaining_limits() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if limit := resource_limit_error(error, "cannot start a command"):
            raise limit from None
        raise


def _failure(label: str, status: int, words: str) -> DataError:
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return JobError(f"{label} was killed", "The machine may be out of memory.")
    message = f"{label} {describe_status(status)}{words}"
    for number, said in _SHORTAGES.items():
        if re.search(said, words) and (limit := resource_limit_error(OSError(number, ""))):
            return JobError(message, limit.hint)
    return CommandFailed(message, "Run it by hand to see more.")
