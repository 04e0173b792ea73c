"""Output that cannot be taken back."""

import contextlib
import fcntl
import os
import subprocess
from collections.abc import Sequence

from featkit._errors import DataError, JobError
from featkit._streams.commands import Commands, describe_status, shell, starting
from featkit._streams.names import output_command
from featkit._streams.sinks import Bytes, earlier_bytes, reporting, write_all, write_through

_PIPE_BYTES = 2**20
_SECONDS_TO_NOTICE_FAILURE = 5


class StreamSink:
    """Standard output, a device, a FIFO or a command.

    What has been written cannot be taken back, so a failure must show in the stream itself. The
    last `hold_back` bytes always wait for the next write: a killed job then leaves a value that is
    cut short. A job that can still act ends the stream with `on_failure`. Only a file that it
    is appended to is put back as it was instead.
    """

    def __init__(self, name: str, descriptor: int | None, hold_back: int, on_failure: bytes):
        self.name = "standard output" if name == "-" else name
        self._is_stdout = descriptor == 1
        self._hold_back, self._on_failure = hold_back, on_failure
        self._held, self._mid_write = b"", False
        self._command = output_command(name)
        self._commands = Commands()
        self._child: subprocess.Popen[bytes] | None = None
        self._descriptor: int | None = None
        self._earlier = self._sent = 0
        # A command starts with the first write, so that a refused job does not run `> file`.
        with reporting(self.name):
            if descriptor is not None:
                self._earlier = earlier_bytes(descriptor)
                self._use(os.dup(descriptor))
            elif self._command is None:
                self._use(os.open(name, os.O_WRONLY))

    def _use(self, descriptor: int) -> None:
        self._descriptor = descriptor
        with contextlib.suppress(OSError, AttributeError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None or (self._command is not None and self._child is None)

    def write(self, pieces: Sequence[Bytes]) -> None:
        last = memoryview(pieces[-1])
        cut = max(0, len(last) - self._hold_back)
        self._send([self._held, *pieces[:-1], last[:cut]])
        self._held = bytes(last[cut:])

    def _send(self, pieces: Sequence[Bytes]) -> None:
        if self._command is not None and self._child is None:
            with starting():
                reading, writing = os.pipe()
            self._use(writing)
            try:
                self._child = self._commands.start(shell(self._command), stdin=reading)
            finally:
                os.close(reading)
        self._mid_write = True
        try:
            write_through(self._counted, pieces)
        except OSError as error:
            if isinstance(error, BrokenPipeError) and self._is_stdout:
                raise
            if self._child:
                self._close()
                ending = describe_status(self._child.wait())
                raise JobError(f"`{self._command}` {ending} before it had read all") from error
            with reporting(self.name):
                raise
        self._mid_write = False

    def _counted(self, pieces: Sequence[Bytes]) -> int:
        assert self._descriptor is not None
        self._sent += (count := os.writev(self._descriptor, pieces))
        return count

    def finish(self) -> None:
        self._send([self._held])
        self._close()
        if self._child and self._child.wait():
            raise DataError(f"`{self._command}` {describe_status(self._child.returncode)}")
        self._commands.stop(kill=False)

    def abandon(self) -> None:
        try:
            if self._descriptor is not None and not os.isatty(self._descriptor):
                with contextlib.suppress(OSError):
                    # A write that was interrupted has cut its entry short already.
                    if not (self._take_back(self._descriptor) or self._mid_write):
                        write_all(self._descriptor, [self._held, self._on_failure])
            self._close()
            if self._child:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(_SECONDS_TO_NOTICE_FAILURE)
        finally:
            self._commands.stop(kill=True)
            if self._child:
                self._child.wait()

    def _take_back(self, descriptor: int) -> bool:
        """Not if another program has appended too."""
        if not self._earlier:
            return False
        if self._sent and os.fstat(descriptor).st_size == self._earlier + self._sent:
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, self._earlier)
                return True
        return not self._sent

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
