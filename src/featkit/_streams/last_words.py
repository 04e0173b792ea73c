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
STAGE_FAILED = "in the pipeline, "  # starts the line that names a failed program of a pipeline
_STAGE_FAILED = re.compile(STAGE_FAILED.encode() + rb"`.*\n")
_COMPLAINT = re.compile("error|fail|invalid|unexpected|no such|cannot|not found|denied", re.I)
_BYTES, _LINES = 600, 4
_KEPT_BYTES = 2**13  # more than ffmpeg's banner
_PIPE_BYTES = 2**20  # the most that a pipe holds
_SECONDS_BETWEEN_LOOKS = 0.005


class LastWords:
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
