"""The short cut for a run with nothing to do: no file that the last one read or wrote has changed.

Its record is only a cache. Without it, or on any doubt, the lists and the parts are gone through.
"""

import contextlib
import hashlib
import os
import stat
from array import array
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import featkit
from featkit._errors import DataError
from featkit._frontend.resolver import Request
from featkit._frontend.settings import ExtractionSettings
from featkit._io.disk import SCRATCH_DISK
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_FILE
from featkit._io.sealed import seal_json, unseal_json
from featkit._io.snapshots import lasting_stamp
from featkit._io.specifiers import to_bytes
from featkit._job.ledger import JobWarnings
from featkit._parts.driver import DirectorySummary
from featkit._parts.fingerprint import SourceStamper
from featkit._run.run import Run

FORMAT = b"featkit-joined 1"


class UpToDateCache:
    """As the guard of the run's inputs it hears of every one, as it was when it was read."""

    def __init__(self, run: Run) -> None:
        self._run, self._stamps, run.inputs.guard = run, dict[str, int](), self._guard
        self.newest = 0  # when an input last changed
        self._is_sure = True  # that files tell all
        self.sources = SourceStamper(self._guard, lambda path: self._stamps.setdefault(path, 0))

    def _guard(self, status: os.stat_result, name: str) -> None:
        self._run.outputs.guard(status, name)
        self._stamps.setdefault(name, hash(lasting_stamp(status)))
        self.newest = max(self.newest, status.st_mtime_ns)
        self._is_sure = self._is_sure and stat.S_ISREG(status.st_mode)

    def add(self, paths: Iterable[str]) -> None:
        """These as they are now, or that they are not there."""
        self._stamps.update((path, _stamp(to_bytes(path))) for path in paths)

    def recall(
        self, path: str, request: Request, settings: ExtractionSettings, *asked: object
    ) -> DirectorySummary | None:
        """The last run's summary, if it was asked the same and every file is as it left it."""
        run, has_command = self._run, "|" in settings.inputs.vtln_map + settings.inputs.utt2spk
        self._is_sure = self._is_sure and not (request.part or run.flags.rejects or has_command)
        context = featkit.__version__, os.getcwd(), request.configs, run.flags.allow_commands
        # What a run with --no-sync has left is not known to be on the disk.
        self._asked = repr((context, settings, asked, run.outputs.disk.syncs))
        self._path, parts = path, request.parts
        with contextlib.suppress(OSError, KeyError, TypeError, AttributeError):
            last = unseal_json(FORMAT, Path(path).read_bytes())
            stamps = map(_stamp, to_bytes(last["paths"]).split(b"\0"))
            is_same = last["asked"] == self._asked and parts in (None, last["summary"]["parts"])
            if self._is_sure and is_same and last["stamps"] == _digest(stamps):
                now = {"elapsed_seconds": run.counts()["elapsed_seconds"], "jobs": run.pool.threads}
                now |= {name: tuple(x) for name, x in last["summary"].items() if type(x) is list}
                summary = DirectorySummary(**last["summary"] | now)
                for warning in last["warnings"].items():
                    run.warnings.once(*warning)
                return summary
        return None

    def begin_joining(self) -> None:
        """The warnings from here on are those that a run with nothing to do repeats."""
        self._run.warnings = JobWarnings()

    def remember(self, summary: DirectorySummary) -> None:
        fields = {
            "asked": self._asked,
            "paths": "\0".join(self._stamps),
            "stamps": _digest(self._stamps.values()),
            "summary": vars(replace(summary, parts_made=0, elapsed_seconds=0, jobs=0)),
            "warnings": self._run.warnings.said,
        }
        with contextlib.suppress(DataError), Outputs(SCRATCH_DISK) as outputs:
            outputs.archive(self._path, ANY_FILE).write([seal_json(FORMAT, fields)])
            if self.sources.hides_files or not (self._is_sure and outputs.changed_files()):
                outputs.cancel()


def _stamp(path: bytes) -> int:
    try:
        return hash(lasting_stamp(os.stat(path)))
    except OSError:
        return 0


def _digest(stamps: Iterable[int]) -> str:
    return hashlib.sha256(array("q", stamps)).hexdigest()
