"""Child processes, such as the `sox ... |` of a wav.scp.

`ChildProcesses` starts them, and promises three things:

- No child outlives featkit, even if featkit is killed with SIGKILL (`_ProcessGroup`).
- A command that hangs is stopped after --command-timeout (`_CommandOutput`).
- A command that fails is an error, which quotes the end of its standard error (`StderrTail`).
"""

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
from typing import IO, TYPE_CHECKING, Self

from featkit._errors import DataError, JobError, resource_limit_error
from featkit._io.specifiers import from_bytes, to_bytes

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_log = logging.getLogger(__name__)

Child = subprocess.Popen[bytes]

# This starts the line on standard error that names the failed program of a pipeline.
_STAGE_FAILED = "in the pipeline, "


class CommandFailed(DataError):
    """A command exited with an error, or ran out of time."""


def shell_arguments(command: str) -> list[bytes]:
    """The arguments that run a command in /bin/sh. It fails if any program of a pipeline does."""
    if "|" in command.replace("||", ""):
        from featkit._io.pipefail import with_checked_pipelines  # Most jobs have no pipeline.

        command = with_checked_pipelines(command, _STAGE_FAILED)
    # Children are not in the terminal's foreground, where touching it would stop them for good.
    return [b"/bin/sh", b"-c", b"trap '' TTIN TTOU; " + to_bytes(command)]


def describe_status(status: int) -> str:
    """How a child ended, as words that follow its name. A negative status is a signal."""
    if not status:
        return "stopped"
    if status > 0:
        return f"exited with status {status}"
    return f"was stopped by signal {-status} ({signal.strsignal(-status)})"


@contextlib.contextmanager
def reporting_start_errors() -> Iterator[None]:
    """If a command cannot start for want of processes or open files, name the limit."""
    try:
        yield
    except OSError as error:
        if limit_error := resource_limit_error(error, "cannot start a command"):
            raise limit_error from None
        raise


class ChildProcesses:
    """Starts the children of one job, from any thread. A `with` block that fails kills them all.

    `timeout` is the seconds that a command whose output is read may keep featkit waiting.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout or math.inf
        self._lock = threading.Lock()
        # Children normally share one group, whose key is `self`. See `_group_key`.
        self._groups: dict[object, _ProcessGroup] = {}
        self._has_ended = False
        self._is_killed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.stop(kill=failure is not None)

    def stop(self, *, kill: bool) -> None:
        """End the job. With `kill`, its children die, and no more can be started."""
        with self._lock:
            self._has_ended = True
            self._is_killed |= kill
            groups = self._groups
            self._groups = {}
        for group in groups.values():
            group.end(kill=kill)

    def start(self, arguments: Sequence[bytes], **streams: int | IO[bytes] | None) -> Child:
        """Start a child, which the caller waits for. `streams` are stdin, stdout and stderr."""
        return self._start_in_group(self, arguments, **streams)

    @contextlib.contextmanager
    def output_of(
        self,
        arguments: Sequence[bytes],
        label: str,
        *,
        keep_stdin: bool = False,
        stream: bool = False,
    ) -> Iterator[IO[bytes]]:
        """Run a command, and give its standard output. Messages call the command `label`.

        If the command fails, that is the error that is raised, even where the reader has already
        tripped over what it wrote. With `keep_stdin` it may read featkit's standard input, unless
        that is a terminal. A `stream` sends a whole table or list and may last as long as the job,
        so the time limit is only on its pauses, and its warnings are passed on.
        """
        with self._group_key() as group_key:
            stdin = None if keep_stdin and not os.isatty(0) else subprocess.DEVNULL
            child = self._start_in_group(
                group_key, arguments, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE
            )
            assert child.stdout and child.stderr
            stderr = StderrTail(child.stderr, relays_warnings=stream)
            output = _CommandOutput(
                child.stdout.fileno(), stderr, lambda: self._is_killed, self._timeout, stream
            )
            try:
                with child.stdout:
                    yield io.BufferedReader(output)
                if self._timeout < math.inf:
                    output.wait_for(lambda seconds: stderr.wait_for_exit(child, seconds))
            except DataError as error:
                if output.has_timed_out:
                    raise _timeout_error(label, self._timeout, stderr.quote(), stream) from None
                # featkit has just closed the pipe, so SIGPIPE is no failure of the command's.
                harmless = (0, -signal.SIGPIPE, 128 + signal.SIGPIPE)
                if stderr.wait_for_exit(child, 1) and child.returncode not in harmless:
                    raise _exit_error(label, child.returncode, stderr.quote()) from None
                error.message += stderr.quote()  # That may explain why the output is bad.
                raise
            else:
                stderr.wait_for_exit(child)
                if child.returncode:
                    raise _exit_error(label, child.returncode, stderr.quote())
            finally:
                child.kill()
                child.wait()
                child.stderr.close()

    @contextlib.contextmanager
    def _group_key(self) -> Iterator[object]:
        """Choose the process group for one command, and note whether the command fails.

        A command gets a group to itself if a timeout may have to kill it alone. So does one that
        starts after the `with` block has ended, as those of a table from `open_table` do.
        """
        is_shared = self._timeout == math.inf and not self._has_ended
        key = self if is_shared else object()
        try:
            yield key
        except BaseException:
            if group := self._groups.get(key):
                group.has_failed = True
            raise
        finally:
            if not is_shared and (group := self._groups.pop(key, None)):
                group.end(kill=False)

    def _start_in_group(
        self, group_key: object, arguments: Sequence[bytes], **streams: int | IO[bytes] | None
    ) -> Child:
        with self._lock, reporting_start_errors():
            if self._is_killed or (self._has_ended and group_key is self):
                raise DataError("the job has stopped")
            if group_key not in self._groups:
                self._groups[group_key] = _ProcessGroup()
            return self._groups[group_key].start(arguments, **streams)


# How shells and their programs say that the machine is at fault, and not the utterance.
_SHORTAGE_MESSAGES = {
    errno.EAGAIN: "Cannot fork|can't fork|fork.*: Resource temporarily unavailable",
    errno.EMFILE: "Pipe call failed|Too many open files",
}


def _exit_error(label: str, status: int, quoted_stderr: str) -> DataError:
    """The error for a failed command. It may be skipped unless the machine is to blame."""
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return JobError(f"{label} was killed", "The machine may be out of memory.")
    message = f"{label} {describe_status(status)}{quoted_stderr}"
    for error_number, pattern in _SHORTAGE_MESSAGES.items():
        limit_error = resource_limit_error(OSError(error_number, ""))
        if limit_error and re.search(pattern, quoted_stderr):
            return JobError(message, limit_error.hint)
    return CommandFailed(message, "Run it by hand to see more.")


def _timeout_error(label: str, timeout: float, quoted_stderr: str, is_stream: bool) -> DataError:
    verb = "was silent" if is_stream else "ran"
    return CommandFailed(
        f"{label} {verb} for more than {timeout:g} s, the --command-timeout{quoted_stderr}",
        "Run it by hand, or raise the limit.",
    )


# The leader of each group is this shell script, which waits on a pipe from featkit. Unless it reads
# `done`, as it will not after SIGKILL, it kills its group.
#
# A descendant that has left the group, as `timeout` does, is found by a mark in its environment,
# where there is a /proc. One in another session is a daemon, such as ssh's shared connection, and
# is spared. The second pass gets what was forked during the first.
_WATCHDOG_SCRIPT = """
read word; [ "$word" = done ] && exit
session() { read stat < "$1/stat" && set -- ${stat##*) } && [ "$4" = "${ours:=$4}" ]; }
ours=; session /proc/$$ && for pass in 1 2; do
  for file in $(grep -lsF %s= /proc/[0-9]*/environ); do
    process=${file%%/*}; session $process && kill -9 ${process#/proc/}
  done
done
kill -9 0
"""
_WATCHDOG_SECONDS = 5  # that the script may take to kill


class _ProcessGroup:
    """A process group that dies with featkit."""

    def __init__(self) -> None:
        # What a failed command has left running is killed, even if the job goes on and ends well.
        self.has_failed = False
        # The random part is in the variable's name and not its value, so that a featkit within a
        # command keeps the outer one's mark.
        self._mark = f"FEATKIT_GROUP_{os.urandom(8).hex()}"
        self._watchdog = subprocess.Popen(
            shell_arguments(_WATCHDOG_SCRIPT % self._mark),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def start(
        self,
        arguments: Sequence[bytes],
        stdin: int | IO[bytes] | None = None,
        stdout: int | IO[bytes] | None = None,
        stderr: int | IO[bytes] | None = None,
    ) -> Child:
        return subprocess.Popen(
            arguments,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            process_group=self._watchdog.pid,
            env=os.environ | {self._mark: "1"},
            # Python's descriptors close by themselves. Inherited ones stay open, for `<(...)`.
            close_fds=False,
        )

    def end(self, *, kill: bool) -> None:
        if not (kill or self.has_failed):
            self._watchdog.communicate(b"done\n")
            return
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._watchdog.communicate(b"kill\n", _WATCHDOG_SECONDS)
        finally:
            # A command may have ended the watchdog.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.wait()


_OUTPUT_POLL_SECONDS = 0.2  # between looks at the time limit, and at whether the job has stopped


class _CommandOutput(io.RawIOBase):
    """A command's standard output, with a limit on how long featkit waits for it.

    Only time that is spent waiting counts against `timeout`, and not time in which the command
    waits for featkit. For a stream the count starts again whenever bytes arrive.
    """

    def __init__(
        self,
        descriptor: int,
        stderr: "StderrTail",
        is_job_killed: Callable[[], bool],
        timeout: float,
        is_stream: bool,
    ) -> None:
        self._descriptor = descriptor
        self._stderr = stderr
        self._is_job_killed = is_job_killed
        self._timeout = timeout
        self._is_stream = is_stream
        self._seconds_waited = 0.0
        self.has_timed_out = False
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self._poll.register(stderr.descriptor, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self.wait_for(self._is_readable_within)
        if self._is_stream:
            self._seconds_waited = 0
        return os.readv(self._descriptor, [buffer])

    def wait_for(self, happens_within: Callable[[float], bool]) -> None:
        """Wait for an event. `happens_within(seconds)` waits at most so long for it."""
        has_happened = happens_within(0)
        while not has_happened:
            self.has_timed_out = self._seconds_waited >= self._timeout
            if self._is_job_killed() or self.has_timed_out:
                raise DataError("the job has stopped")
            started = time.monotonic()
            has_happened = happens_within(_OUTPUT_POLL_SECONDS)
            # If it took longer than was asked for, featkit itself was suspended, as by Ctrl-Z.
            self._seconds_waited += min(time.monotonic() - started, _OUTPUT_POLL_SECONDS)

    def _is_readable_within(self, seconds: float) -> bool:
        ready = dict(self._poll.poll(1000 * seconds))
        if self._stderr.descriptor in ready:
            self._stderr.drain()
            if not self._stderr.is_open:
                self._poll.unregister(self._stderr.descriptor)
        return self._descriptor in ready


_QUOTED_LINES = 4
_QUOTED_BYTES = 600
_KEPT_BYTES = 2**13  # more than ffmpeg's banner
_PIPE_BYTES = 2**20  # the most that a pipe holds
_EXIT_POLL_SECONDS = 0.005
_WARNING_LINE = re.compile(rb"^(?:warning: |(?=WARNING \())(.*)", re.MULTILINE)  # ours, or Kaldi's
_STAGE_FAILED_LINE = re.compile(_STAGE_FAILED.encode() + rb"`.*\n")
_COMPLAINT = re.compile("error|fail|invalid|unexpected|no such|cannot|not found|denied", re.I)


class StderrTail:
    """Keeps the end of what a command writes to its standard error, for an error message.

    Whoever waits for the command must call `drain` meanwhile, or it would stall on a full pipe.

    If a program fails early in a pipeline, the lines just before its failure are kept too, since
    later programs would bury them. With `relays_warnings`, warnings go to featkit's log as they
    come: those of a command that sends a table tell what it has left out.
    """

    def __init__(self, pipe: IO[bytes], *, relays_warnings: bool = False) -> None:
        self.descriptor = pipe.fileno()
        self.is_open = True
        self._relays_warnings = relays_warnings
        self._unfinished_line = b""
        self._tail = b""
        self._up_to_failed_stage = b""
        self._poll = select.poll()
        self._poll.register(self.descriptor, select.POLLIN)

    def drain(self, seconds: float = 0) -> None:
        """Take what is in the pipe, after waiting at most `seconds` for something to come."""
        if not self.is_open:
            return
        for _, events in self._poll.poll(1000 * seconds):
            is_hung_up = events == select.POLLHUP
            received = b"" if is_hung_up else os.read(self.descriptor, _PIPE_BYTES)
            self.is_open = bool(received)
            self._keep(received)
            if self._relays_warnings:
                self._relay_warnings(received)

    def wait_for_exit(self, child: Child, seconds: float | None = None) -> bool:
        """Drain the pipe until the child exits, and say whether it did so within `seconds`.

        The end of the pipe is not waited for, since a descendant may keep it open for longer.
        """
        started = time.monotonic()

        def seconds_left() -> float | None:
            return None if seconds is None else max(0, started + seconds - time.monotonic())

        while self.is_open and child.poll() is None and seconds_left() != 0:
            self.drain(_EXIT_POLL_SECONDS)
        try:
            child.wait(seconds_left())
        except subprocess.TimeoutExpired:
            return False
        self.drain()
        return True

    def quote(self) -> str:
        """The last few lines, each indented on a new line, to be appended to a message."""
        self.drain()
        last_lines = _filled_lines(self._tail[-_QUOTED_BYTES:])[-_QUOTED_LINES:]
        return "".join(f"\n  | {line}" for line in self._lines_of_failed_stage() + last_lines)

    def _keep(self, received: bytes) -> None:
        text = self._tail + received
        if not self._up_to_failed_stage and (report := _STAGE_FAILED_LINE.search(text)):
            self._up_to_failed_stage = text[: report.end()][-_KEPT_BYTES:]
            text = text[report.end() :]
        self._tail = text[-_KEPT_BYTES:]

    def _relay_warnings(self, received: bytes) -> None:
        whole_lines, _, rest = (self._unfinished_line + received).rpartition(b"\n")
        self._unfinished_line = rest[:_QUOTED_BYTES]
        for warning in _WARNING_LINE.findall(whole_lines):
            _log.warning("%s", from_bytes(warning[:_QUOTED_BYTES]).rstrip())

    def _lines_of_failed_stage(self) -> list[str]:
        """What the failed program of a pipeline probably wrote, and then the line that names it.

        All programs share one pipe. So the last line that reads like a complaint is taken to be
        the failed program's, with one line after it and a few before.
        """
        lines = [line[:_QUOTED_BYTES] for line in _filled_lines(self._up_to_failed_stage)]
        if not lines:
            return []
        *written, report = lines
        complaints = [number for number, line in enumerate(written) if _COMPLAINT.search(line)]
        stop = complaints[-1] + 2 if complaints else len(written)
        return [*written[:stop][-_QUOTED_LINES:], report]


def _filled_lines(text: bytes) -> list[str]:
    return [line.strip() for line in from_bytes(text).splitlines() if line.strip()]
