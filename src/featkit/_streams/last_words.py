"""The end of what a command writes to its standard error."""

import logging
import os
import re
import select
import subprocess
import time
from typing import IO

from featkit._streams.names import from_bytes

_log = logging.getLogger(__name__)
_WARNING = re.compile(rb"^(?:warning: |(?=WARNING \())(.*)", re.MULTILINE)  # ours, or Kaldi's
_BYTES, _LINES = 600, 4
_PIPE_BYTES = 2**20  # the most that a pipe holds
_SECONDS_BETWEEN_LOOKS = 0.005


class LastWords:
    """Whoever waits for the command must `listen`, or it would stall on a full pipe.

    It `relays` the warnings of one that sends a table, since they tell what that has left out.
    """

    def __init__(self, pipe: IO[bytes], *, relays: bool = False) -> None:
        self._relays, self._line = relays, b""
        self.descriptor, self.is_open, self._end = pipe.fileno(), True, b""
        self._poll = select.poll()
        self._poll.register(self.descriptor, select.POLLIN)

    def listen(self, seconds: float = 0) -> None:
        for _, events in self._poll.poll(1000 * seconds) if self.is_open else ():
            is_hung_up = events == select.POLLHUP
            more = b"" if is_hung_up else os.read(self.descriptor, _PIPE_BYTES)
            self._end, self.is_open = (self._end + more[-_BYTES:])[-_BYTES:], bool(more)
            if self._relays:
                lines, _, rest = (self._line + more).rpartition(b"\n")
                self._line = rest[:_BYTES]
                for warning in _WARNING.findall(lines):
                    _log.warning("%s", from_bytes(warning[:_BYTES]).rstrip())

    def until_end(self, child: "subprocess.Popen[bytes]", seconds: float | None = None) -> bool:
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
        lines = [line.strip() for line in from_bytes(self._end).splitlines() if line.strip()]
        return "".join(f"\n  | {line}" for line in lines[-_LINES:])
