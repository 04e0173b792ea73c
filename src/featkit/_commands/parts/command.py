"""`--parts` for any AUDIO: an archive for each part, and one index in the order of the list."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from featkit._audio.sources import Source
from featkit._columns import columns
from featkit._commands.parts.dispatch import make_due_parts, run_for, settle_parts
from featkit._commands.parts.files import PartFiles
from featkit._commands.parts.names import as_named, part_files, stored_as
from featkit._commands.parts.plan import Timeline, parts_of
from featkit._commands.parts.records import Record, Written
from featkit._commands.parts.stamps import Stamp, Stamps
from featkit._commands.parts.summaries import PartsSummary
from featkit._commands.parts.work import Extraction
from featkit._inputs.corpus import Corpus
from featkit._inputs.forms import form_by_name, is_stream
from featkit._inputs.utterances import Utterance, UtteranceList, in_chunks
from featkit._run.lists import Lists, Made, wanted_by
from featkit._run.origins import provenance_of
from featkit._run.output import SideFiles
from featkit._run.request import Request, summary_fields, warn_of_mixed_rates
from featkit._run.run import Run
from featkit._run.screen import screened
from featkit._run.variants import Variants
from featkit._streams.file_sink import FileSink
from featkit._streams.names import (
    ReadSpecifier,
    from_bytes,
    parse_read,
)
from featkit._streams.replacing import FEATURES
from featkit._streams.spool import chunks_of
from featkit._tables.ark import open_index
from featkit._tables.provenance import record_index


def in_parts(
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
        lists = None if only else Lists(run, settings, has_places=True)
        access = run.begin(audio, verbose=settings.output.verbose > 0)

        source, stamp = _for_all_workers(given := parse_read(audio), run, files, only)
        wanted = wanted_by(settings)
        corpus = Corpus(source, segments, access, settings.manifests, wanted, original=given.name)
        corpus.is_for_parts = True
        timeline = Timeline(listed := UtteranceList(corpus.chunks()), by_name=False)
        numbers = timeline.split(parts := settle_parts(request, files, timeline))
        run.outputs.will_replace(target.scp or "")
        run.outputs.set_aside(FEATURES, *{files.archive(number + 1) for number in range(parts)})
        run.inputs.check_again()
        run.ledger.total, run.other_files = len(listed), corpus.other_files
        own = in_chunks(x for x in listed if numbers[x.recording] == only)
        listed = UtteranceList(screened(run, corpus, own if only else listed.chunks()))
        planned = parts_of(listed.chunks(), numbers, [only] if only else range(1, parts + 1), stamp)
        records, work = make_due_parts(
            run, request, Extraction(settings, corpus.places), planned, files
        )

        variants = Variants(settings.inputs)
        (written := Written(records, _keys_in_order(records, listed, variants))).count(run)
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
                        map(Made, lines, written.keys, written.frames, *audio_facts, places)
                    )
                if listing:
                    listing.write(written.index(archive))
                    record_index(run.outputs, listing, provenance_of(settings, None))
                run.outputs.commit()
    return PartsSummary(**summary_fields(run, settings), **work)


def _keys_in_order(records: list[Record], listed: UtteranceList, variants: Variants) -> list[str]:
    lines = [key for chunk in listed.chunks() for key in columns(chunk)[0]]
    if not variants:
        return lines
    turns = {key: turn for turn, key in enumerate(lines)}
    keys = (key for record in records for key in record.keys)
    return sorted(keys, key=lambda key: turns[variants.line_of(key)])


def _lines_of(
    keys: list[str], listed: UtteranceList, variants: Variants
) -> Iterator[Utterance[Source]]:
    lines = iter(listed)
    for own, group in itertools.groupby(variants.line_of(key) for key in keys):
        line = next(line for line in lines if line.key == own)
        yield from (line for _ in group)


def _for_all_workers(
    audio: ReadSpecifier, run: Run, files: PartFiles, only: int | None
) -> tuple[ReadSpecifier, Callable[[Source], Stamp]]:
    """AUDIO as they can read it, and what tells whether one of its sources has changed.

    A stream is copied beside the parts for as long as the run lasts. Any audio that it holds is
    known by its contents.
    """
    form, stamps = form_by_name(audio), Stamps(run.inputs.guard)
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

    def stamp(x: Source) -> Stamp:
        is_copied = x.name.startswith(start)
        return (x.name.replace(start, f"{contents}:"), [], False) if is_copied else stamps.of(x)

    return ReadSpecifier(form, copy.draft), stamp
