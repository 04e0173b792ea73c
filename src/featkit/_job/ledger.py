"""The account of what a job leaves out, and the one policy on how much it may."""

import logging
import math
import re
import threading
from collections.abc import Callable, Sequence
from fractions import Fraction

from featkit._errors import DataError, Filtered, UsageError
from featkit._io.outputs import ListOutput
from featkit._io.specifiers import to_bytes
from featkit._io.text import InputProblems

Failures = Sequence[tuple[str, DataError]]

RECORDING_TOPIC = "of "  # starts the topic of a warning about one recording

_log = logging.getLogger(__name__)
_NAMED = 20
_LIMIT = re.compile(r"([0-9]{1,18})|([0-9]{1,3}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})%|all", re.IGNORECASE)


class JobWarnings:
    """Says one thing on each topic, from any thread. If it is `quiet`, it only takes note."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.said: dict[str, str] = {}
        self._quiet, self._lock, self._remarks = quiet, threading.Lock(), 0

    def once(self, topic: str, message: str) -> None:
        with self._lock:
            if topic in self.said:
                return
            self._remarks += topic.startswith(RECORDING_TOPIC)
            if self._remarks > _NAMED and topic.startswith(RECORDING_TOPIC):
                topic, message = "remarks", "more recordings are read with such a warning"
            if topic not in self.said and not self._quiet:
                _log.warning("%s", message)
            self.said.setdefault(topic, message)


class Ledger:
    filtered_for = "too short"

    def __init__(
        self,
        limit: int | str | None,
        rejects: ListOutput | None,
        verbose: bool,
        is_permissive: Callable[[], bool] = lambda: False,
    ) -> None:
        """`is_permissive` is asked each time, since a table with `,p` may be opened later."""
        self.skipped = 0
        self.filtered = 0
        self.total: int | None = None  # unknown for a stream, until it ends
        self._rejects, self._verbose = rejects, verbose
        self._problems = InputProblems()
        self._given, self._is_permissive = limit, is_permissive
        self._limit = None if limit is None else _LIMIT.fullmatch(str(limit))
        if limit is not None and not (self._limit and float(self._limit[2] or 0) <= 100):
            raise UsageError(
                f"--skip-bad must be a count, a percentage or 'all', not '{limit}'",
                "For example: --skip-bad 10, --skip-bad 0.5% or --skip-bad all.",
            )

    @property
    def limit(self) -> int | str | None:
        """Kaldi's `,p` holds only without a limit of the user's."""
        return "all" if self._given is None and self._is_permissive() else self._given

    @property
    def left_out(self) -> int:
        return self.skipped + self.filtered

    def allowance(self) -> float:
        if not self._limit:
            return math.inf if self.limit else 0
        count, percent = self._limit.groups()
        if count:
            return int(count)
        if percent and self.total is not None:
            return math.floor(Fraction(percent) * self.total / 100)
        return math.inf

    def leave_out(self, failures: Failures) -> None:
        """Pass over these utterances if the limit allows all that are bad, and else end the job."""
        bad = [error for _, error in failures if not isinstance(error, Filtered)]
        for error in bad:
            self._problems.add(error.message, error.hint)
        before, self.skipped = self.skipped, self.skipped + len(bad)
        self.filtered += len(failures) - len(bad)
        self._check()
        if self._rejects:
            lines = (f"{key}\t{' '.join(error.message.split())}\n" for key, error in failures)
            self._rejects.write([to_bytes(line) for line in lines])
        for number, error in enumerate(bad, before + 1):
            if self._verbose or number <= _NAMED:
                _log.warning("skipping %s", error.message)
            elif number == _NAMED + 1:
                _log.warning("skipping more, which are only counted; --rejects FILE lists them all")

    def _check(self) -> None:
        if self.skipped > self.allowance():
            if self._limit:
                hint = f"That is more than the {self.allowance()} that --skip-bad allows."
            else:
                is_rare = self.total is None or 100 * self.skipped <= self.total
                enough = "1%" if is_rare else self.skipped
                hint = f"Fix the input, or leave out such utterances with --skip-bad {enough}."
            self._problems.raise_if_any(hint)

    def close(self, written: int) -> None:
        self.total = written + self.skipped + self.filtered
        self._check()
        if not written:
            self._problems.raise_if_any("No utterance is left to write.")
            cause = (
                f"all {self.filtered} utterances are {self.filtered_for}"
                if self.total
                else "the input is empty"
            )
            raise DataError(f"nothing to write: {cause}")
