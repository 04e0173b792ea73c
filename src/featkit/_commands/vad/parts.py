"""Decisions in parts, and for a data directory. A worker is sent the places of the features."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from featkit._audio.sources import Source
from featkit._commands.data_dir.folder import VadFolder
from featkit._commands.parts.dispatch import make_due_parts, run_for, settle_parts
from featkit._commands.parts.files import PartFiles
from featkit._commands.parts.names import as_named, part_files, stored_as
from featkit._commands.parts.plan import Timeline, parts_of
from featkit._commands.parts.records import Written
from featkit._commands.parts.stamps import Stamp, Stamps
from featkit._commands.parts.summaries import TablePartsSummary
from featkit._commands.vad.deciding import check_features, deciding
from featkit._errors import DataError, UsageError
from featkit._features.batches import Backend
from featkit._features.cpu.backend import CpuBackend
from featkit._features.then.options import DecisionOptions
from featkit._inputs.utterances import Utterance, UtteranceList, in_chunks
from featkit._run.origins import stored_provenance
from featkit._run.request import Request
from featkit._run.run import Run
from featkit._run.settings import OutputOptions
from featkit._run.tables import Change, TableReader, matrices
from featkit._streams.outputs import Outputs
from featkit._streams.replacing import DECISIONS, OWN_INDEX
from featkit._tables.access import Access
from featkit._tables.ark import open_index
from featkit._tables.catalogs import open_catalog
from featkit._tables.catalogs.base import Catalog, Entry
from featkit._tables.catalogs.script import Script
from featkit._tables.history import RecordFinder
from featkit._tables.ranges import split_range
from featkit._tables.stored import Stored
from featkit._tables.values import Policy


class _AtPlaces(TableReader):
    def __init__(self, change: Change, access: Access) -> None:
        super().__init__(change)
        self._access, self._records = access, RecordFinder()

    def _open(self, place: str, key: str) -> Stored:
        return self._records.describe(self._access.at(place), place, key)

    def split(self, utterances: Iterable[Utterance[Source]]) -> Iterator[Utterance[Entry]]:
        for key, (place, *_), *_ in utterances:
            opener = functools.partial(self._open, place, key)
            yield Utterance(key, Entry(key, f"{key}: {place}", opener))


@dataclass(frozen=True)
class Deciding:
    chosen: DecisionOptions
    output: OutputOptions
    trust_pickle: bool
    columns, origin = 1, None

    def options(self) -> dict[str, Any]:
        values, usual = vars(self.chosen) | {"binary": self.output.binary}, self.defaults()
        return {name: value for name, value in values.items() if value != usual[name]}

    def defaults(self) -> dict[str, Any]:
        return vars(DecisionOptions()) | {"binary": True}

    def line_of(self, key: str) -> str:
        return key

    def backend(self, *_: object) -> Backend:
        return CpuBackend()

    def cards(self, *_: object) -> int:
        return 0

    def reader(self, run: Run, groups: Sequence[UtteranceList], _: Backend | None) -> _AtPlaces:
        policy = Policy(trust_pickle=self.trust_pickle, allow_commands=run.flags.allow_commands)
        access = Access(policy, run.inputs, run.problems)
        return _AtPlaces(deciding(self.chosen, run.warnings), access)


def in_parts(
    source: str,
    output: str | None,
    index: str | None,
    feat_dir: str | None,
    request: Request,
    work: Deciding,
) -> TablePartsSummary:
    """With no `output`, the source is a data directory."""
    with run_for(request) as run:
        only = request.part
        if output is None:
            files: PartFiles = (folder := _folder(source, feat_dir))
        else:
            target, files = part_files(output, index, only, "vad")
            work = replace(work, output=stored_as(target, work.output))
            listing = (
                None if only or not target.scp else open_index(run.outputs, target.scp, target.name)
            )
        files.disk = run.outputs.disk
        catalog = open_catalog(source, run.begin(source, trust_pickle=work.trust_pickle))
        check_features(stored_provenance(catalog, source, run.inputs), source, work.chosen, run)
        run.ledger.total, run.ledger.filtered_for = len(catalog), "unvoiced"
        listed = list(_places(run, catalog))
        keys = catalog.keys()  # Those left out too, so that a missing file moves no part.
        timeline = Timeline((Utterance(key, Source("")) for key in keys), by_name=False)
        numbers = timeline.split(parts := settle_parts(request, files, timeline))
        run.outputs.set_aside(DECISIONS, *{files.archive(number + 1) for number in range(parts)})
        own = in_chunks(x for x in listed if only in (None, numbers[x.key]))
        planned = parts_of(own, numbers, [only] if only else range(1, parts + 1), _stamper(run))
        records, done = make_due_parts(run, request, work, planned, files)
        (written := Written(records, [x.key for x in listed])).count(run)
        if not only:
            run.ledger.close(run.utterances)
            with files.indexing(records):
                if output is None:
                    _index_directory(source, folder, written)
                elif listing:
                    listing.write(written.index(as_named(target, files)))
                run.outputs.commit()
    return TablePartsSummary(**run.counts(), parts=parts, parts_made=done["parts_made"])


def _folder(data_dir: str, feat_dir: str | None) -> VadFolder:
    if "" in (data_dir, feat_dir):
        raise UsageError("--data-dir or --feat-dir is an empty name", "Is a variable not set?")
    if not os.path.isfile(os.path.join(data_dir, "feats.scp")):
        raise DataError(f"{data_dir} has no feats.scp", "Run featkit mfcc --data-dir first.")
    return VadFolder(data_dir, feat_dir, "vad")


def _index_directory(data_dir: str, folder: VadFolder, written: Written) -> None:
    with Outputs(folder.disk, through_links=False) as outputs:
        index = outputs.listing(os.path.join(data_dir, "vad.scp"), OWN_INDEX)
        index.write(written.index(folder.archive))
        if outputs.changed_files():
            folder.back_up("vad.scp")


def _places(run: Run, catalog: Catalog) -> Iterator[Utterance[Source]]:
    listed = (
        dict(zip(catalog.keys(), catalog.places(), strict=True))
        if isinstance(catalog, Script)
        else {}
    )
    for key, entry, *_ in matrices(run, catalog):
        if not (place := listed.get(key) or entry.open().place):
            hint = "Name an archive or an scp, or drop --parts."
            raise UsageError(f"the parts could not each read {catalog.name}", hint)
        yield Utterance(key, Source(place, kind="command" if place.endswith("|") else ""))


def _stamper(run: Run) -> Callable[[Source], Stamp]:
    stamps = Stamps(run.inputs.guard)

    def stamp(source: Source) -> Stamp:
        text, *more = stamps.of(Source(split_range(source.name)[0]).located(run.inputs.guard))
        return f"{source.name} {text}", *more  # type: ignore[return-value]

    return stamp
