"""`--parts` for any AUDIO: an archive for each part, and one index in the order of the list."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from featkit._audio.sources import AudioSource
from featkit._columns import columns_of
from featkit._corpus.forms import form_by_name, is_stream
from featkit._corpus.lists import CorpusLists
from featkit._corpus.utterances import Utterance, UtteranceList, in_chunks
from featkit._corpus.variants import Variants
from featkit._extraction.provenance import provenance_of
from featkit._extraction.written_lists import WrittenLists, WrittenUtterance, annotations_for
from featkit._frontend.resolver import Request, summary_fields, warn_of_mixed_rates
from featkit._io.atomic import FileSink
from featkit._io.replacing import FEATURE_ARCHIVE_FILE
from featkit._io.specifiers import ReadSpecifier, from_bytes, parse_rspecifier
from featkit._io.spool import chunks_of
from featkit._parts.driver import PartsSummary, make_due_parts, run_for, settle_parts
from featkit._parts.files import PartFiles, as_named, part_files, stored_as
from featkit._parts.fingerprint import SourceStamp, SourceStamper
from featkit._parts.plan import Timeline, parts_of
from featkit._parts.records import JoinedRecords, PartRecord
from featkit._parts.tasks import ExtractionTask
from featkit._run.output import SideFiles
from featkit._run.run import Run
from featkit._run.screen import screened
from featkit._tables.ark_writer import open_index
from featkit._tables.provenance import record_index


def extract_in_parts(
    audio: str, segments: str | None, output: str, index: str | None, request: Request
) -> PartsSummary:
    with run_for(request) as run:
        settings = request.settings(run.inputs)
        kind, cuts = settings.features.name, settings.output.write_cuts
        target, files = part_files(output, index, request.part, kind, cuts)
        settings = replace(settings, output=stored_as(target, settings.output))
        only, files.disk = request.part, run.outputs.disk
        listing = (
            None if only or target.scp is None else open_index(run.outputs, target.scp, target.name)
        )
        side_files = None if only else SideFiles(run.outputs, settings.output)
        lists = None if only else WrittenLists(run, settings, has_places=True)
        access = run.begin(audio, verbose=settings.output.verbose > 0)

        source, stamp = _for_all_workers(given := parse_rspecifier(audio), run, files, only)
        wanted = annotations_for(settings)
        corpus = CorpusLists(
            source, segments, access, settings.manifests, wanted, original=given.name
        )
        corpus.is_for_parts = True
        timeline = Timeline(listed := UtteranceList(corpus.chunks()), by_name=False)
        numbers = timeline.split(parts := settle_parts(request, files, timeline))
        run.outputs.will_replace(target.scp or "")
        run.outputs.reserve_names(
            FEATURE_ARCHIVE_FILE, *{files.archive(number + 1) for number in range(parts)}
        )
        run.inputs.guard_again()
        run.ledger.total, run.other_files = len(listed), corpus.other_files
        own = in_chunks(x for x in listed if numbers[x.recording] == only)
        listed = UtteranceList(screened(run, corpus, own if only else listed.chunks()))
        planned = parts_of(listed.chunks(), numbers, [only] if only else range(1, parts + 1), stamp)
        records, work = make_due_parts(
            run, request, ExtractionTask(settings, corpus.places), planned, files
        )

        variants = Variants(settings.inputs)
        (written := JoinedRecords(records, _keys_in_order(records, listed, variants))).count(run)
        if side_files and lists is not None:
            run.ledger.close(run.utterances)
            warn_of_mixed_rates(run, settings)
            archive = as_named(target, files)
            with files.indexing(records):
                side_files.write(zip(written.keys, written.frames, written.seconds, strict=True))
                if lists:
                    lines = _lines_of(written.keys, listed, variants)
                    audio_facts = written.seconds, written.rates, written.multichannel
                    places = written.places(archive)
                    lists.write(
                        map(
                            WrittenUtterance,
                            lines,
                            written.keys,
                            written.frames,
                            *audio_facts,
                            places,
                        )
                    )
                if listing:
                    listing.write(written.index(archive))
                    record_index(run.outputs, listing, provenance_of(settings, None))
                run.outputs.commit()
    return PartsSummary(**summary_fields(run, settings), **work)


def _keys_in_order(
    records: list[PartRecord], listed: UtteranceList, variants: Variants
) -> list[str]:
    lines = [key for chunk in listed.chunks() for key in columns_of(chunk)[0]]
    if not variants:
        return lines
    turns = {key: turn for turn, key in enumerate(lines)}
    keys = (key for record in records for key in record.keys)
    return sorted(keys, key=lambda key: turns[variants.line_of(key)])


def _lines_of(
    keys: list[str], listed: UtteranceList, variants: Variants
) -> Iterator[Utterance[AudioSource]]:
    lines = iter(listed)
    for own, group in itertools.groupby(variants.line_of(key) for key in keys):
        line = next(line for line in lines if line.key == own)
        yield from (line for _ in group)


def _for_all_workers(
    audio: ReadSpecifier, run: Run, files: PartFiles, only: int | None
) -> tuple[ReadSpecifier, Callable[[AudioSource], SourceStamp]]:
    """AUDIO as they can read it, and what tells whether one of its sources has changed.

    A stream is copied beside the parts for as long as the run lasts. Any audio that it holds is
    known by its contents.
    """
    form, stamps = form_by_name(audio), SourceStamper(run.inputs.guard)
    if form not in ("", "ark") or not is_stream(audio.name):
        return audio, stamps.of
    with run.inputs.open(audio.name) as stream:
        files.prepare()
        copy, digest = FileSink(files.own(only or 0, "audio")), hashlib.sha256()
        run.cleanup.callback(copy.abandon)
        for chunk in chunks_of(stream):
            copy.write([chunk])
            digest.update(chunk)
    copy.finish()
    contents, start = digest.hexdigest(), f"{from_bytes(os.fsencode(copy.draft))}:"

    def stamp(x: AudioSource) -> SourceStamp:
        is_copied = x.name.startswith(start)
        return (x.name.replace(start, f"{contents}:"), [], False) if is_copied else stamps.of(x)

    return ReadSpecifier(form, copy.draft), stamp
