"""Everything that goes to standard error: errors, warnings, notes and progress.

A terminal gets colour from rich and a bar from tqdm. A log gets plain lines, and imports neither.
Keys and paths come from users' files, so they are escaped and never interpreted as markup.
"""

import contextlib
import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

# Called with the number of utterances that are done, and their total if that is known.
ShowProgress = Callable[[int, int | None], None]

_SECONDS_BETWEEN_LOG_LINES = 30
# Control characters but the newline, marks that reorder text, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udcff]")

_stderr_lock = threading.RLock()  # Warnings come from any thread.
_progress_bar: "tqdm[NoReturn] | None" = None


def say(label: str, colour: str, message: str) -> None:
    """Print `label: message`. On a terminal the label has this colour."""
    # A closed standard error must not turn a finished job into a failed one.
    with _stderr_lock, contextlib.suppress(OSError):
        if not sys.stderr.isatty():
            print(f"{label}: {printable(message)}", file=sys.stderr, flush=True)
            return
        from rich.console import Console
        from rich.text import Text

        if _progress_bar is not None:
            _progress_bar.clear()
        line = Text.assemble((f"{label}:", f"bold {colour}"), " ", printable(message))
        Console(stderr=True).print(line, soft_wrap=True)


def error(message: str) -> None:
    say("error", "red", message)


def warning(message: str) -> None:
    say("warning", "yellow", message)


class LogHandler(logging.Handler):
    """Prints what the library logs, as a warning or as a note."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            warning(record.getMessage())
        else:
            say("note", "cyan", record.getMessage())


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey, or could not show."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        is_byte = code < 0x100 or code > 0xDC00  # Python decodes a bad byte to 0xDC00 + byte.
        return f"\\x{code & 0xFF:02x}" if is_byte else f"\\u{code:04x}"

    return _UNPRINTABLE.sub(escape, text)


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2f} s"
    if seconds < 3600:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.2f} h"


def plural(count: int, noun: str) -> str:
    """For example `1 frame` or `1,200 frames`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_columns(columns: Iterable[tuple[str, str]]) -> str:
    """For example `audio=path, text=sentence, start`, where the last is named as its role."""
    return ", ".join(role if role == name else f"{role}={name}" for role, name in columns)


def progress(label: str) -> contextlib.AbstractContextManager[ShowProgress]:
    """Give a callback that draws a bar on a terminal, or writes a line now and then to a log."""
    if sys.stderr.isatty():
        return _progress_as_bar(label)
    return contextlib.nullcontext(_progress_as_lines(label))


@contextlib.contextmanager
def _progress_as_bar(label: str) -> Iterator[ShowProgress]:
    global _progress_bar
    from tqdm import tqdm

    def draw(done: int, total: int | None) -> None:
        global _progress_bar
        with _stderr_lock:
            if _progress_bar is None:  # The total is not known before the first call.
                _progress_bar = tqdm(
                    desc=label, total=total, unit=" utt", leave=False, smoothing=0.05
                )
            _progress_bar.update(done - _progress_bar.n)

    try:
        yield draw
    finally:
        with _stderr_lock:
            if _progress_bar is not None:
                _progress_bar.close()
                _progress_bar = None


def _progress_as_lines(label: str) -> ShowProgress:
    started = last_written = time.monotonic()

    def write(done: int, total: int | None) -> None:
        nonlocal last_written
        if not done:
            return
        now = time.monotonic()
        if now - last_written < _SECONDS_BETWEEN_LOG_LINES:
            return
        last_written = now
        line = plural(done, "utterance")
        if total:
            seconds_left = (now - started) * (total / done - 1)
            line += f" of {total:,}, about {format_duration(seconds_left)} left"
        say(label, "cyan", line)

    return write
