"""From a table, or audio, and its texts and labels to a pack."""

import os
import re
from dataclasses import replace
from typing import Any

from featkit._commands.audio_or_features import audio_in
from featkit._commands.pack.audio import pack_audio
from featkit._commands.pack.features import pack_features
from featkit._commands.pack.records import Records
from featkit._commands.pack.summaries import PackSummary
from featkit._errors import UsageError
from featkit._inputs.frames import find_frame_rate
from featkit._inputs.joined import Joined, lists_of_directory
from featkit._inputs.options import ManifestOptions
from featkit._options.declare import take
from featkit._options.keywords import also_takes
from featkit._run.front_ends import as_recorded
from featkit._run.origins import (
    FromTable,
    after_slicing,
    refuse_mixed_front_ends,
    stored_provenance,
)
from featkit._run.output import Encoder, SideFiles, check
from featkit._run.request import Choice, Request, named_front_end
from featkit._run.run import Run
from featkit._run.settings import OutputOptions, RunFlags
from featkit._streams.names import Name, optional_name
from featkit._tables.access import Access
from featkit._tables.base import TableWriter
from featkit._tables.catalogs import open_catalog
from featkit._tables.catalogs.pack import Pack
from featkit._tables.label_sequences import holds_sequences
from featkit._tables.packs.writer import PackWriter
from featkit._tables.values import Policy
from featkit._tables.vocabulary import Spelling, Vocabulary

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) *([kmgt]?)b?", re.IGNORECASE)


class _Holds(TableWriter):
    """What a pack can store, for `check`."""

    takes_compression = True


@also_takes(OutputOptions, RunFlags, Choice, without=("preset", "model", "config"))
def pack(
    source: Name,
    output: Name,
    *,
    text: Name | None = None,
    labels: Name | None = None,
    captions: Name | None = None,
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    preset: str | None = None,
    model: Name | None = None,
    config: Name | None = None,
    vocab: Name | None = None,
    unit: str | None = None,
    start_token: str | None = None,
    end_token: str | None = None,
    unknown_token: str | None = None,
    shard_size: int | str = "1G",
    shuffle: bool = True,
    seed: int = 0,
    trust_pickle: bool = False,
    features: str | None = None,
    segments: Name | None = None,
    device: str = "auto",
    backend: str = "auto",
    **flags: Any,
) -> PackSummary:
    """Do what `featkit pack` does. For audio, it takes the options of `extract_fbank`.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> featkit.pack("feats.ark", "pack", dtype="float16").utterances
    4
    """
    source, options = os.fspath(source), OutputOptions(**take(flags, OutputOptions))
    check(options, _Holds)
    if (dtype := options.dtype or "float32") == "float64" or not options.binary:
        raise UsageError("a pack holds float32 or float16, in binary form", "Drop the flag.")
    tokens = zip(Spelling._fields, (unit, start_token, end_token, unknown_token), strict=True)
    asked = {name: value for name, value in tokens if value is not None}
    spelling = Spelling(**asked).checked()
    encoder = Encoder(options if options.compress else replace(options, dtype=dtype), True)
    origin: dict[str, Any] = {"preset": preset, "model": model, "config": config}
    request = Request(features, device=device, backend=backend, **origin, **flags)
    paths = {"text": text, "labels": labels, "captions": captions}
    lists = {name: optional_name(path) for name, path in paths.items()}
    with Run(request.flags) as run:
        writer = PackWriter(run.outputs, os.fspath(output), _bytes_of(shard_size))
        side_files = SideFiles(run.outputs, options)
        vocabulary = (
            None if vocab is None else Vocabulary.read(os.fspath(vocab), spelling, run.inputs)
        )
        records = Records(run, writer, encoder, side_files, spelling, vocabulary)
        access = run.begin(source, trust_pickle=trust_pickle)
        own = {} if captions else lists_of_directory(source)
        if flags.get("text_column") == "none":
            own.pop("text", None)
        lists |= {name: path for name, path in own.items() if not lists[name]}
        # Only with a front end is a command run to see whether it sends audio.
        probe = access if request.given else Access(Policy(), run.inputs, run.problems)
        of_audio = [name for name in request.given if name not in origin]
        manifests, shuffle_seed = ManifestOptions.picked(flags), seed if shuffle else None
        if audio := audio_in(source, optional_name(segments), of_audio, probe, manifests):
            if (captions, frame_rate) != (None, None):
                cause = "--captions and --frame-rate are for stored features"
                raise UsageError(f"{source} is audio, and {cause}", "Cut it with --segments.")
            if frame_shift is not None:
                request.add(frame_shift=frame_shift)
            return pack_audio(records, audio, request, access, lists, shuffle_seed)
        named = named_front_end(run.inputs, **origin)
        beside = source if captions is not None or options.write_utt2dur else ""
        front = as_recorded(named) if named else None
        catalog = open_catalog(source, access)
        refuse_mixed_front_ends(catalog, run.inputs)
        provenance = stored_provenance(catalog, source, run.inputs)
        rate = find_frame_rate(
            *(frame_rate, frame_shift, beside, run.inputs, front),
            provenance=provenance,
            assume=captions is None,
        )
        if captions is not None:
            provenance = after_slicing(provenance, source)
        records.remember(FromTable(provenance))
        side_files.frame_seconds = rate.seconds
        rows = Joined(catalog, access, rate=rate, **lists)
        if rows.labels is not None:
            records.has_label_sequences = holds_sequences(rows.labels)
        elif isinstance(catalog, Pack) and captions is None:
            records.has_label_sequences = catalog.has_label_sequences
        if isinstance(catalog, Pack):  # Ids that a model may have learned stay as they are.
            records.label_ids = catalog.labels if labels is None else None
            if vocab is text is captions is None and (stored := catalog.vocabulary()):
                records.spelling = stored.spelling._replace(**asked)
                records.vocabulary = stored if records.spelling == stored.spelling else None
        pack_features(
            records, rows, source, named, provenance, shuffle_seed, has_captions=bool(captions)
        )
    return PackSummary(**run.counts(), unknown_share=records.unknown_share)


def _bytes_of(size: int | str) -> int:
    match = _SIZE.fullmatch(str(size).strip())
    if not match or float(match[1]) <= 0:
        raise UsageError(f"--shard-size cannot be '{size}'", "Write bytes, or 500M or 1G.")
    return int(float(match[1]) * 1000 ** " kmgt".index(match[2].lower() or " "))
