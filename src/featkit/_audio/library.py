"""Recordings that several threads cut segments from. What needs decoding is decoded once."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from featkit._audio.base import Audio, BadAudio
from featkit._audio.opening import Opener
from featkit._audio.sources import Source
from featkit._streams.commands import Commands
from featkit._streams.spool import Spool


class _Shared:
    def __init__(self, uses: int) -> None:
        self.uses = uses
        self.lock = threading.Lock()
        self.stack = contextlib.ExitStack()
        self.outcome: Audio | BadAudio | None = None
        self.by_range = False
        self.turn: int | None = None  # its place among the recordings that are slow to open


class Library:
    """`uses` counts the utterances of each source that has several, in the order of first use."""

    def __init__(
        self, commands: Commands, spool: Spool, uses: Mapping[Source, int], threads: int
    ) -> None:
        self._commands = commands
        self._opener = Opener(commands, spool)
        self._shared = {source: _Shared(count) for source, count in uses.items()}
        # All workers may be waiting for one recording, so the next few are decoded meanwhile.
        self._slow = [source for source in uses if source.is_slow_to_open()]
        for turn, source in enumerate(self._slow):
            self._shared[source].turn = turn
        self._threads, self._started = threads, 0
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._commands.stop(kill=failure is not None)
        self._pool.shutdown(cancel_futures=True)
        for shared in self._shared.values():
            shared.stack.close()

    @contextlib.contextmanager
    def open(self, source: Source, uses: int) -> Iterator[Audio]:
        """A reader for `uses` of the source's utterances."""
        with contextlib.ExitStack() as stack:
            if shared := self._shared.get(source):
                self._look_ahead(shared)
                stack.callback(self._release, shared, uses)
                audio = self._obtain(source, shared, stack)
                if isinstance(audio, BadAudio):
                    raise BadAudio(audio.message, audio.hint)
                yield audio or self._opener.open(source, stack)
            else:
                yield self._opener.open(source, stack)

    def _obtain(
        self, source: Source, shared: _Shared, stack: contextlib.ExitStack
    ) -> Audio | BadAudio | None:
        """Decoded audio is kept for everyone. A file that is read by range is each reader's own,
        so that few are open at once: the first gets it in `stack`, and the others get None."""
        with shared.lock, contextlib.ExitStack() as opened:
            if shared.outcome is None and shared.uses and not shared.by_range:
                try:
                    audio = self._opener.open(source, opened)
                except BadAudio as error:
                    shared.outcome = error.with_traceback(None)
                    return error
                if audio.holds_file:
                    shared.by_range = True
                    stack.push(opened.pop_all())
                    return audio
                shared.outcome, shared.stack = audio, opened.pop_all()
            return shared.outcome

    def _release(self, shared: _Shared, uses: int) -> None:
        with shared.lock:
            shared.uses -= uses
            if not shared.uses:
                shared.stack.close()
                shared.outcome = None

    def _look_ahead(self, shared: _Shared) -> None:
        if shared.turn is None:
            return
        with self._lock:
            stop = shared.turn + self._threads
            for source in self._slow[max(self._started, shared.turn + 1) : stop]:
                self._pool.submit(self._warm, source)
            self._started = max(self._started, stop)

    def _warm(self, source: Source) -> None:
        """Any failure here happens again for the worker that needs the recording."""
        with contextlib.ExitStack() as stack:
            self._obtain(source, self._shared[source], stack)
