"""Gathering CMVN statistics, of stored features or of audio."""

import logging
import os
from collections.abc import Callable
from typing import Any

from featkit._commands.audio_or_features import audio_in, settings_for
from featkit._commands.extract import corpus_of, feed_features, summary_of
from featkit._corpus.variants import Variants
from featkit._errors import UsageError
from featkit._extraction.provenance import (
    FromAudio,
    refuse_mixed_front_ends,
    refuse_unknown_padding,
    stored_provenance,
)
from featkit._frontend.resolver import FrontEndOptions, Request
from featkit._frontend.settings import InputOptions, JobOptions
from featkit._io.outputs import Outputs
from featkit._io.replacing import CMVN_ARCHIVE_FILE, FileKind, kind_starting_with
from featkit._io.specifiers import PathName, optional_name, parse_wspecifier, to_bytes
from featkit._job.summaries import TableSummary
from featkit._options.job import ManifestOptions
from featkit._options.keywords import also_takes
from featkit._run.run import Run
from featkit._run.sums import Sums, Write
from featkit._run.tables import TableReader, matrices
from featkit._tables.formats.statistics import encode_global_statistics, is_wenet_statistics
from featkit._tables.lists import SpeakerMap
from featkit._tables.readers import open_catalog
from featkit._tables.writers import SingleValueWriter, is_archive, open_writer

_log = logging.getLogger(__name__)
_FORMATS = {"": "kaldi", ".json": "wenet", ".npz": "espnet", ".mvn": "funasr"}
_OWNERS = {"wenet": "WeNet's JSON", "espnet": "ESPnet's file", "funasr": "FunASR's am.mvn"}
_REPLACED_BY = {
    "wenet": FileKind("WeNet's statistics", is_wenet_statistics),
    "espnet": kind_starting_with(
        "ESPnet's statistics", rb"PK\x03\x04.{26}(count|sum|sum_square)\.npy"
    ),
    "funasr": kind_starting_with("FunASR's am.mvn", rb"(\xef\xbb\xbf)?\s*<Nnet>"),
}


@also_takes(JobOptions, FrontEndOptions)
def compute_cmvn(
    source: PathName,
    output: PathName,
    index: PathName | None = None,
    *,
    utt2spk: PathName | None = None,
    format: str | None = None,
    binary: bool = True,
    trust_pickle: bool = False,
    features: str | None = None,
    segments: PathName | None = None,
    device: str = "auto",
    backend: str = "auto",
    **flags: Any,
) -> TableSummary:
    """Do what `featkit cmvn` does. For audio, it takes the options of `extract_fbank`.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> _ = featkit.compute_cmvn("feats.ark", "global_cmvn")
    >>> featkit.load("global_cmvn").shape
    (2, 81)
    """
    name, cuts = os.fspath(source), optional_name(segments)
    request = Request(features, device=device, backend=backend, **flags)
    with Run(request.flags) as run:
        # As in compute-cmvn-stats, a specifier asks for a table: without speakers, by utterance.
        is_table = utt2spk is not None or bool(parse_wspecifier(os.fspath(output)).kind)
        names = os.fspath(output), optional_name(index)
        write = _writer(run.outputs, *names, _form(names[0], format, binary, is_table), is_table)
        access = run.begin(source, trust_pickle=trust_pickle)
        audio = audio_in(name, cuts, request.given, access, ManifestOptions.picked(flags))
        catalog = None if audio else open_catalog(name, access)
        speakers = (
            None if utt2spk is None else SpeakerMap(os.fspath(utt2spk), run.inputs, run.problems)
        )
        run.problems.raise_if_any()

        request.applies_statistics = False  # These are to take their place.
        settings = settings_for("cmvn", request, run) if audio else None
        owner = _owner(
            speakers, variants := Variants(settings.inputs if settings else InputOptions())
        )
        origin = FromAudio(settings) if settings else None
        sums = Sums(run.pool.map, owner, write if is_table and not speakers else None, None, origin)
        if audio and settings:
            backend_used = feed_features(
                run, corpus_of(*audio, access, settings), settings, request, sums
            )
        elif catalog is not None:
            refuse_mixed_front_ends(catalog, run.inputs)
            refuse_unknown_padding(stored_provenance(catalog, name, run.inputs), name)
            run.ledger.total = catalog.known_length()
            run.feed(matrices(run, catalog), TableReader(), sums)
        counted = {x.removeprefix(y) for x in sums.totals for y in ("", *variants.prefixes)}
        if speakers and (idle := speakers.all() - counted):
            _log.warning("%d speakers, such as %s, have no features to count", len(idle), min(idle))
        if sums.totals:
            write(sorted(sums.totals.items(), key=lambda item: to_bytes(item[0])))
    return summary_of(run, settings, backend_used) if settings else TableSummary(**run.counts())


def _owner(speakers: SpeakerMap | None, variants: Variants) -> Callable[[str], str]:
    """From a key to the name of its statistics."""
    if speakers is None:
        return lambda _: "global"

    def of_variant(key: str) -> str:
        line, variant = variants.parse(key)
        return variant.renamed(speakers.of(line))

    return of_variant if variants else speakers.of


def _form(name: str, chosen: str | None, binary: bool, is_table: bool) -> str:
    if chosen is not None and chosen not in _FORMATS.values():
        raise UsageError(f"--format must be one of {', '.join(_FORMATS.values())}, not '{chosen}'")
    by_name = _FORMATS.get(ending := os.path.splitext(name)[1].lower(), "kaldi")
    if (form := chosen or by_name) != by_name != "kaldi":
        raise UsageError(f"a name with {ending} means --format {by_name}", "Choose another.")
    if is_table and form in ("espnet", "funasr") and not chosen:  # A table may have such a name.
        form = "kaldi"
    return form if form != "kaldi" else "binary" if binary else "text"


def _writer(outputs: Outputs, name: str, index: str | None, form: str, is_table: bool) -> Write:
    is_kaldis = form in ("binary", "text")
    if is_table and not is_kaldis:
        raise UsageError(f"{_OWNERS[form]} holds only global statistics", "Name an archive.")
    if is_table or (is_kaldis and name.lower().endswith(".npy")):
        writer = open_writer(outputs, name, index, kind=CMVN_ARCHIVE_FILE)
        if form == "text":
            writer.prefer_text()
        return writer.write
    if index is not None or not (is_archive(name) or form == "espnet"):
        raise UsageError(
            "global statistics are one matrix with no key, so they go in no table or index",
            "Name a plain file, x.json, x.npz, x.mvn or x.npy, or give --utt2spk.",
        )
    if is_kaldis:
        lone = SingleValueWriter(outputs, name)
        if form == "text":
            lone.prefer_text()
        return lone.write
    sink = outputs.archive(name, _REPLACED_BY[form])
    return lambda totals: sink.write(encode_global_statistics(totals[0][1], form))
