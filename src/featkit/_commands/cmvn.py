"""Gathering CMVN statistics, of stored features or of audio."""

import logging
import os
from collections.abc import Callable
from typing import Any

from featkit._commands.audio_or_features import audio_in, settings_for
from featkit._commands.extract import corpus_of, feed_features, summary_of
from featkit._errors import UsageError
from featkit._inputs.options import ManifestOptions
from featkit._inputs.speakers import Speakers
from featkit._options.keywords import also_takes
from featkit._run.origins import (
    FromAudio,
    refuse_mixed_front_ends,
    refuse_unknown_padding,
    stored_provenance,
)
from featkit._run.request import Choice, Request
from featkit._run.run import Run
from featkit._run.settings import InputOptions, RunFlags
from featkit._run.summaries import TableSummary
from featkit._run.sums import Sums, Write
from featkit._run.tables import TableReader, matrices
from featkit._run.variants import Variants
from featkit._streams.names import Name, optional_name, parse_write, to_bytes
from featkit._streams.outputs import Outputs
from featkit._streams.replacing import STATISTICS, FileKind, starting
from featkit._tables.catalogs import open_catalog
from featkit._tables.statistics import encode_global, is_json
from featkit._tables.writers import LoneWriter, is_archive, open_writer

_log = logging.getLogger(__name__)
_FORMATS = {"": "kaldi", ".json": "wenet", ".npz": "espnet", ".mvn": "funasr"}
_OWNERS = {"wenet": "WeNet's JSON", "espnet": "ESPnet's file", "funasr": "FunASR's am.mvn"}
_REPLACED_BY = {
    "wenet": FileKind("WeNet's statistics", is_json),
    "espnet": starting("ESPnet's statistics", rb"PK\x03\x04.{26}(count|sum|sum_square)\.npy"),
    "funasr": starting("FunASR's am.mvn", rb"(\xef\xbb\xbf)?\s*<Nnet>"),
}


@also_takes(RunFlags, Choice)
def compute_cmvn(
    source: Name,
    output: Name,
    index: Name | None = None,
    *,
    utt2spk: Name | None = None,
    format: str | None = None,
    binary: bool = True,
    trust_pickle: bool = False,
    features: str | None = None,
    segments: Name | None = None,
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
        is_table = utt2spk is not None or bool(parse_write(os.fspath(output)).kind)
        names = os.fspath(output), optional_name(index)
        write = _writer(run.outputs, *names, _form(names[0], format, binary, is_table), is_table)
        access = run.begin(source, trust_pickle=trust_pickle)
        audio = audio_in(name, cuts, request.given, access, ManifestOptions.picked(flags))
        catalog = None if audio else open_catalog(name, access)
        speakers = (
            None if utt2spk is None else Speakers(os.fspath(utt2spk), run.inputs, run.problems)
        )
        run.problems.refuse_any()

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


def _owner(speakers: Speakers | None, variants: Variants) -> Callable[[str], str]:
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
        writer = open_writer(outputs, name, index, kind=STATISTICS)
        if form == "text":
            writer.prefer_text()
        return writer.write
    if index is not None or not (is_archive(name) or form == "espnet"):
        raise UsageError(
            "global statistics are one matrix with no key, so they go in no table or index",
            "Name a plain file, x.json, x.npz, x.mvn or x.npy, or give --utt2spk.",
        )
    if is_kaldis:
        lone = LoneWriter(outputs, name)
        if form == "text":
            lone.prefer_text()
        return lone.write
    sink = outputs.archive(name, _REPLACED_BY[form])
    return lambda totals: sink.write(encode_global(totals[0][1], form))
