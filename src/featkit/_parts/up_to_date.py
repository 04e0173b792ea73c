"""The short cut for a run on a data directory that has nothing to do.

The parts' records already save the work of such a run. But to compare them, the run must parse
every list, plan the parts, read every record and rebuild every output. Recipes and Makefiles
repeat that run often, and for 10,000 parts it takes five times as long as this short cut (see
docs/performance.md). Here the run only takes the status of each file that the last run read or
wrote. If none has changed, it repeats that run's summary and warnings.

This cache never decides that anything is stale. On any doubt it stands aside, and the records
decide. So its file may be deleted at any time. That file has a line `featkit-joined 1 CRC32`, and
then JSON with these fields:

    asked      the last run's request
    paths      the files that it read, wrote or found absent, joined by NUL
    stamps     a digest of their `lasting_stamp`s, the same stamps that the records go by
    summary    the fields of its `DirectorySummary`
    warnings   by topic, those that a run with nothing to do would give
"""

import contextlib
import hashlib
import os
import stat
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from featkit._errors import DataError
from featkit._frontend.settings import ExtractionSettings
from featkit._io.disk import SCRATCH_DISK
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_FILE
from featkit._io.sealed import seal_json, unseal_json
from featkit._io.snapshots import lasting_stamp
from featkit._io.specifiers import to_bytes
from featkit._job.job import Job
from featkit._job.ledger import JobWarnings
from featkit._options.job import ExtractionJobOptions
from featkit._parts.driver import DirectorySummary
from featkit._parts.fingerprint import SourceStamper
from featkit._version import VERSION

_HEADING = b"featkit-joined 1"
_ABSENT = 0  # in the place of a stamp's hash


def describe_request(
    options: ExtractionJobOptions, settings: ExtractionSettings, arguments: Sequence[object]
) -> str | None:
    """All that a run is asked, as text. None if such a run can never take the short cut.

    `arguments` are plain values: those of the command that neither of the other two holds. The
    number of jobs, the device and the back end do not count, just as in a part's record.
    """
    reads_from_command = "|" in settings.inputs.vtln_map + settings.inputs.utt2spk
    if options.part or options.rejects or reads_from_command:
        return None
    groups = settings.features, settings.inputs, settings.output, settings.manifests
    values = {name: getattr(group, name) for group in groups for name in group.fields()}
    front_end = settings.features.name, settings.base, settings.is_channel_chosen
    # What a run with --no-sync has left is not known to be on the disk.
    context = VERSION, os.getcwd(), options.allow_commands, options.no_sync
    return repr((context, front_end, values, arguments))


class UpToDateCache:
    """Notes each file that a job reads or writes, and compares them for the next job.

    Create it before the job opens anything. It takes over as the guard of the job's inputs, and so
    sees the status of each one at the moment when it is opened.
    """

    def __init__(self, job: Job, options: ExtractionJobOptions) -> None:
        self.newest_input_ns = 0  # the latest mtime among the inputs
        self.stamper = SourceStamper(self._note_input, on_absent=self._note_absent)
        self._job = job
        self._asked_parts = options.parts
        self._stamp_hashes: dict[str, int] = {}  # by path; a corpus may have millions of files
        self._inputs_are_files = True  # A pipe or a device has no status that tells its data.
        job.inputs.guard = self._note_input

    def _note_input(self, status: os.stat_result, path: str) -> None:
        self._job.outputs.guard(status, path)
        self._stamp_hashes.setdefault(path, hash(lasting_stamp(status)))
        self.newest_input_ns = max(self.newest_input_ns, status.st_mtime_ns)
        if not stat.S_ISREG(status.st_mode):
            self._inputs_are_files = False

    def _note_absent(self, path: str) -> None:
        self._stamp_hashes.setdefault(path, _ABSENT)

    def note_files(self, paths: Iterable[str]) -> None:
        """Note these files as they are now, or that they do not exist."""
        self._stamp_hashes.update((path, _hash_of_stamp(to_bytes(path))) for path in paths)

    def recall(self, cache_path: str, request: str | None) -> DirectorySummary | None:
        """The last run's summary, if that run was asked the same and no file has changed since.

        Its warnings are then given again.
        """
        if request is None or not self._inputs_are_files:
            return None
        # Any of these errors means that the file is missing, damaged or of another version.
        with contextlib.suppress(OSError, KeyError, TypeError, AttributeError):
            last = unseal_json(_HEADING, Path(cache_path).read_bytes())
            if last["asked"] != request:
                return None
            if self._asked_parts not in (None, last["summary"]["parts"]):
                return None
            paths = to_bytes(last["paths"]).split(b"\0")
            if last["stamps"] != _digest(map(_hash_of_stamp, paths)):
                return None
            fields: dict[str, Any] = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in last["summary"].items()
            }
            fields["elapsed_seconds"] = self._job.summary().elapsed_seconds
            fields["jobs"] = self._job.pool.threads
            summary = DirectorySummary(**fields)
            for topic, message in last["warnings"].items():
                self._job.warnings.once(topic, message)
            return summary
        return None

    def forget_warnings(self) -> None:
        """Call this once the parts are made, whose warnings a later run must not repeat."""
        self._job.warnings = JobWarnings()

    def store(self, cache_path: str, request: str | None, summary: DirectorySummary) -> None:
        """Write the cache, if the files' status tells all. A failure to write it is no error."""
        if request is None or not self._inputs_are_files or self.stamper.has_seen_opaque:
            return
        fields = {
            "asked": request,
            "paths": "\0".join(self._stamp_hashes),
            "stamps": _digest(self._stamp_hashes.values()),
            "summary": vars(replace(summary, parts_made=0, elapsed_seconds=0, jobs=0)),
            "warnings": self._job.warnings.said,
        }
        with contextlib.suppress(DataError), Outputs(SCRATCH_DISK) as outputs:
            outputs.archive(cache_path, ANY_FILE).write([seal_json(_HEADING, fields)])
            if not outputs.changed_files():
                outputs.cancel()


def _hash_of_stamp(path: bytes) -> int:
    """Unlike that of a string, the hash of a tuple of integers is the same in every process."""
    try:
        return hash(lasting_stamp(os.stat(path)))
    except OSError:
        return _ABSENT


def _digest(stamp_hashes: Iterable[int]) -> str:
    return hashlib.sha256(array("q", stamp_hashes)).hexdigest()
