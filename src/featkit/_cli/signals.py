"""Ctrl-C, SIGTERM and SIGHUP as an exception, raised only where the job can unwind."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType


class Signalled(BaseException):
    """Unwinds the job, so that its children and its unfinished files go too."""


def _on_signal(number: int, frame: FrameType | None) -> None:
    if not _is_delicate(frame):
        raise Signalled(number)
    signal.signal(signal.SIGALRM, lambda _, later: _on_signal(number, later))
    signal.setitimer(signal.ITIMER_REAL, 0.01)


def _is_delicate(frame: FrameType | None) -> bool:
    """Whether an exception here would be swallowed, or leave a lock held that workers wait for."""
    if frame and frame.f_code.co_name in ("__enter__", "__exit__"):
        return True
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("importlib", "llvmlite") or frame.f_code.co_name == "__del__":
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def raising() -> Iterator[None]:
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    heard = [n for n in numbers if signal.getsignal(n) is not signal.SIG_IGN]  # not under nohup
    try:
        for number in heard:
            signal.signal(number, _on_signal)
        yield
    finally:
        for number in (*heard, signal.SIGALRM):  # Nothing is left to unwind.
            signal.signal(number, signal.SIG_IGN)
