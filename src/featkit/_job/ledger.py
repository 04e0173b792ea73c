"""What a job tells its user: the account of the utterances that it leaves out, and its warnings."""

import logging
import math
import re
import threading
from collections.abc import Callable, Sequence

from featkit._errors import DataError, Filtered, UsageError
from featkit._io.outputs import ListOutput
from featkit._io.specifiers import to_bytes
from featkit._io.text import InputProblems

Failures = Sequence[tuple[str, DataError]]  # each with its utterance's key

# It starts the topic of a warning about one recording. Workers send their warnings by topic.
_RECORDING_TOPIC = "recording "
_log = logging.getLogger(__name__)
_MOST_NAMED = 20  # Further skipped utterances, and further odd recordings, are only counted.
_SKIP_LIMIT = re.compile(
    r"(?P<count>[0-9]{1,18})|(?P<percent>[0-9]{1,3}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})%|all",
    re.IGNORECASE,
)


class JobWarnings:
    """Logs one warning on each topic, from any thread.

    A worker's warnings are `quiet`: they are only kept in `said`, for the main process to log.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        self.said: dict[str, str] = {}  # by topic
        self._quiet = quiet
        self._lock = threading.Lock()
        self._recordings_named = 0

    def about_recording(self, name: str, message: str) -> None:
        """Warn of one recording. After a few of them, one more warning stands for all the rest."""
        self.once(_RECORDING_TOPIC + name, message)

    def once(self, topic: str, message: str) -> None:
        with self._lock:
            if topic in self.said:
                return
            if topic.startswith(_RECORDING_TOPIC):
                self._recordings_named += 1
                if self._recordings_named > _MOST_NAMED:
                    topic, message = "remarks", "more recordings are read with such a warning"
            if topic not in self.said and not self._quiet:
                _log.warning("%s", message)
            self.said.setdefault(topic, message)


class Ledger:
    """Counts the utterances that a job leaves out, and ends the job when they are too many.

    An utterance is *skipped* if it is bad, which --skip-bad must allow. It is *filtered* if an
    option such as --min-duration asked for that, which is always allowed. Both go to --rejects.
    """

    # For the error if no utterance is left: "nothing to write: all 3 utterances are too short".
    action = "write"
    filtered_for = "too short"

    def __init__(
        self,
        limit: int | str | None,
        rejects: ListOutput | None,
        verbose: bool,
        is_permissive: Callable[[], bool] = lambda: False,
    ) -> None:
        """`is_permissive` tells whether an input has Kaldi's flag `,p`. One may be opened later."""
        self.skipped = 0
        self.filtered = 0
        self.total: int | None = None  # unknown for a stream, until it ends
        self.on_left_out: Callable[[Failures], None] | None = None
        self._rejects = rejects
        self._verbose = verbose
        self._problems = InputProblems()
        self._given_limit = limit
        self._is_permissive = is_permissive
        self._parsed_limit = None if limit is None else _parse_skip_limit(limit)

    @property
    def limit(self) -> int | str | None:
        """The value of --skip-bad. Without one, Kaldi's flag `,p` stands for `all`."""
        if self._given_limit is None and self._is_permissive():
            return "all"
        return self._given_limit

    @property
    def left_out(self) -> int:
        return self.skipped + self.filtered

    def allowance(self) -> float:
        """How many utterances may be skipped. A percentage binds only once the total is known."""
        if not self._parsed_limit:
            return math.inf if self.limit else 0
        count, percent = self._parsed_limit.groups()
        if count:
            return int(count)
        if percent and self.total is not None:
            whole, _, decimals = percent.partition(".")  # Floats would make 0.57% of 10,000 56.
            return int(whole + decimals) * self.total // (100 * int(10 ** len(decimals)))
        return math.inf

    def leave_out(self, failures: Failures) -> None:
        """Pass over these utterances, or end the job if that would skip too many."""
        bad = [error for _, error in failures if not isinstance(error, Filtered)]
        for error in bad:
            self._problems.add(error.message, error.hint)
        skipped_before = self.skipped
        self.skipped += len(bad)
        self.filtered += len(failures) - len(bad)
        self._enforce_limit()
        if self.on_left_out:
            self.on_left_out(failures)
        if self._rejects:
            lines = (f"{key}\t{' '.join(error.message.split())}\n" for key, error in failures)
            self._rejects.write([to_bytes(line) for line in lines])
        for number, error in enumerate(bad, skipped_before + 1):
            if self._verbose or number <= _MOST_NAMED:
                _log.warning("skipping %s", error.message)
            elif number == _MOST_NAMED + 1:
                _log.warning("skipping more, which are only counted; --rejects FILE lists them all")

    def _enforce_limit(self) -> None:
        if self.skipped <= self.allowance():
            return
        if self._parsed_limit:
            hint = f"That is more than the {self.allowance()} that --skip-bad allows."
        else:
            is_rare = self.total is None or 100 * self.skipped <= self.total
            enough = "1%" if is_rare else self.skipped
            hint = f"Fix the input, or leave out such utterances with --skip-bad {enough}."
        self._problems.raise_if_any(hint)

    def close(self, written: int) -> None:
        """Check the limit against the true total, and refuse a job that has written nothing."""
        self.total = written + self.left_out
        self._enforce_limit()
        if written:
            return
        self._problems.raise_if_any(f"No utterance is left to {self.action}.")
        cause = f"all {self.filtered} utterances are {self.filtered_for}"
        raise DataError(
            f"nothing to {self.action}: {cause if self.total else 'the input is empty'}"
        )


def _parse_skip_limit(limit: int | str) -> re.Match[str]:
    parsed = _SKIP_LIMIT.fullmatch(str(limit))
    if not parsed or float(parsed["percent"] or 0) > 100:
        raise UsageError(
            f"--skip-bad must be a count, a percentage or 'all', not '{limit}'",
            "For example: --skip-bad 10, --skip-bad 0.5% or --skip-bad all.",
        )
    return parsed
