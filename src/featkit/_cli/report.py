"""Everything that goes to standard error. Users' text is shown there, never interpreted."""

import contextlib
import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_SECONDS_BETWEEN_LOG_LINES = 30
# Control characters but the newline, marks that reorder text, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udcff]")

_lock = threading.RLock()
_bars: list[Any] = []


def printable(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\x{code & 0xFF:02x}" if code < 0x100 or code > 0xDC00 else f"\\u{code:04x}"

    return _UNPRINTABLE.sub(escape, text)


def say(label: str, colour: str, message: str) -> None:
    # A closed standard error must not turn a finished job into a failed one.
    with _lock, contextlib.suppress(OSError):
        if not sys.stderr.isatty():
            print(f"{label}: {printable(message)}", file=sys.stderr, flush=True)
            return
        from rich.console import Console
        from rich.text import Text

        for bar in _bars:
            bar.clear()
        line = Text.assemble((f"{label}:", f"bold {colour}"), " ", printable(message))
        Console(stderr=True).print(line, soft_wrap=True)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say(*(("warning", "yellow") if warning else ("note", "cyan")), record.getMessage())


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:.2f} h"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """A callback that draws a bar on a terminal, and writes a line now and then to a log."""
    if not sys.stderr.isatty():
        yield _log_lines(label)
        return
    from tqdm import tqdm

    def draw(done: int, total: int | None) -> None:
        with _lock:
            if not _bars:
                _bars.append(
                    tqdm(desc=label, total=total, unit=" utt", leave=False, smoothing=0.05)
                )
            _bars[0].update(done - _bars[0].n)

    try:
        yield draw
    finally:
        with _lock:
            while _bars:
                _bars.pop().close()


def _log_lines(label: str) -> Callable[[int, int | None], None]:
    started = last = time.monotonic()

    def write(done: int, total: int | None) -> None:
        nonlocal last
        if done and (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LOG_LINES:
            last, line = now, plural(done, "utterance")
            if total:
                line += (
                    f" of {total:,}, about {duration((now - started) * (total / done - 1))} left"
                )
            say(label, "cyan", line)

    return write
