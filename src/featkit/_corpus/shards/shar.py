"""The audio of lhotse Shar: `recording.N.tar`, with the cuts of `cuts.N.jsonl.gz`.

For each cut the tar has two members: ID.flac, or another format, with just the cut's samples, and
ID.json, a lhotse recording that describes them. A cut without audio has ID.nodata and ID.nometa.
"""

import functools
import glob
import os
import re

from featkit._audio.sources import AudioSource
from featkit._corpus.folders import FolderListing
from featkit._corpus.manifests import lhotse
from featkit._corpus.manifests.readers import json_records, utterances_of_records
from featkit._corpus.reading import ReadingContext, key_from_text, refused_source
from featkit._corpus.shards.members import (
    ListedShard,
    key_prefix,
    line_in_audio,
    repeated_key_hint,
    walk_tar,
    warn_of_unlisted,
)
from featkit._corpus.shards.tar import parse_json_member
from featkit._corpus.utterances import Utterance, Utterances
from featkit._errors import DataError
from featkit._io.file_types import PeekedInput, foreign_file_error, open_and_peek
from featkit._io.record_values import parse_text
from featkit._io.records import RecordFields
from featkit._io.shar_names import (
    refuse_gap_in_shar,
    shar_field_and_suffix,
    shar_sibling,
    shar_sibling_names,
)
from featkit._io.specifiers import to_bytes
from featkit._options.job import ManifestOptions

_PLACEHOLDER = re.compile(rb'"type":\s*"shar"')  # in place of a recording's file
_FETCH_HINT = "Copy or download it. Each cuts.N.jsonl.gz needs its recording.N.tar."


def _field_of(path: str) -> str:
    field, _ = shar_field_and_suffix(path) or ("", "")
    return field


def is_named_as_cuts(path: str) -> bool:
    return _field_of(path) == "cuts"


def is_cuts_of_shard(file: PeekedInput, options: ManifestOptions) -> bool:
    """Whether these are cuts whose audio is in a shard. Those of a Shar of features may not be."""
    if not (is_named_as_cuts(file.name) and _PLACEHOLDER.search(file.head)):
        return False
    # Only another field, such as a second recording, may be in the Shar.
    return bool(_recordings_of(file.name, options)) or not re.search(
        rb'"type":\s*"file"', file.head
    )


def _where_recordings_are(cuts: str, options: ManifestOptions) -> str:
    """The path that the cuts would have beside their recordings."""
    is_elsewhere = os.path.isdir(options.audio_root) and not shar_sibling(cuts, "recording")
    return os.path.join(options.audio_root, os.path.basename(cuts)) if is_elsewhere else cuts


def _recordings_of(cuts: str, options: ManifestOptions) -> str | None:
    return shar_sibling(_where_recordings_are(cuts, options), "recording")


def with_recordings(cuts: str, context: ReadingContext) -> ListedShard:
    """Return the shard of these cuts."""
    shard = _recordings_of(cuts, context.options)
    if not shard:
        missing = shar_sibling_names(_where_recordings_are(cuts, context.options), "recording")[0]
        hint = f"{_FETCH_HINT} If that is in another folder, name it with --audio-root."
        raise DataError(f"{cuts}: the shard {missing} is missing", hint)
    return ListedShard(shard, functools.partial(_read, shard, cuts, context))


def with_cuts(shard: str, context: ReadingContext) -> ListedShard | None:
    """Return a shard with its cuts, or None if it is no part of a Shar."""
    if _field_of(shard) != "recording":
        return None
    any_cuts = os.path.join(glob.escape(os.path.dirname(shard)), "cuts.*jsonl*")
    if any_cuts not in context.searches.patterns:
        context.searches.patterns.append(any_cuts)
    if cuts := shar_sibling(shard, "cuts"):
        return ListedShard(shard, functools.partial(_read, shard, cuts, context))
    if any(shar_sibling(cuts, "recording") for cuts in glob.iglob(any_cuts)):
        missing = shar_sibling_names(shard, "cuts")[0]
        raise DataError(f"{shard} has no cuts: {missing} is missing", _FETCH_HINT)
    return None


def without_other_fields(names: list[str]) -> list[str]:
    """A pattern such as `shar/*.tar` names every field of a shard, but means its recordings."""
    recordings = {name for name in names if _field_of(name) == "recording"}
    if not recordings:
        return names
    return [
        name
        for name in names
        if name in recordings or recordings.isdisjoint(shar_sibling_names(name, "recording"))
    ]


def shards_of_folder(folder: FolderListing, context: ReadingContext) -> list[str]:
    """Return a folder's shards, but of a Shar only its recordings, which must all be there."""
    shards = []
    for shard in folder.shards:
        cuts = shar_sibling(shard, "cuts")
        if _field_of(shard) == "recording" or not cuts:
            shards.append(shard)
        elif not shar_sibling(shard, "recording") and not _has_recordings(os.path.dirname(cuts)):
            raise DataError(
                f"{os.path.dirname(cuts)} is a lhotse Shar with no audio, but {_field_of(shard)}",
                "Its features may be the IN of convert, inspect, cmvn or pack. For audio, export "
                "it again with the field `recording`.",
            )
    folders = {os.path.dirname(shard) for shard in shards if _field_of(shard) == "recording"}
    for file in sorted(filter(is_named_as_cuts, folder.files)):
        path = os.fsdecode(to_bytes(file))
        _, suffix = shar_field_and_suffix(path) or ("", "")
        if suffix[1:].isdigit() and os.path.dirname(path) in folders:
            with_recordings(path, context)  # for its error
    refuse_gap_in_shar(file for file in folder.files if os.path.dirname(file) in folders)
    return shards


def _has_recordings(folder: str) -> bool:
    return any(_field_of(name) == "recording" for name in os.listdir(folder or "."))


def _list_recordings(
    shard: str, context: ReadingContext
) -> tuple[dict[str, AudioSource], dict[str, RecordFields]]:
    """Return the audio of a shard and its descriptions, each by the id of its cut."""
    sources: dict[str, AudioSource] = {}
    recordings: dict[str, RecordFields] = {}
    for tar, member in walk_tar(shard, context):
        cut_id, extension = os.path.splitext(member.name)
        try:
            if extension == ".json":
                recording = parse_json_member(tar.text(member))
                if isinstance(recording, dict) and "sources" in recording:
                    recordings[cut_id] = recording
            elif extension not in (".nodata", ".nometa"):
                sources[cut_id] = tar.source(member)
        except DataError as error:
            raise tar.blame(member, error) from None
    return sources, recordings


def _read(shard: str, cuts: str, context: ReadingContext) -> Utterances:
    sources, recordings = _list_recordings(shard, context)
    unlisted = set(sources)
    paths = context.paths_of_manifest(cuts)
    prefix = key_prefix(context)
    context.dialect.note("lhotse Shar")

    def parse(line: int, cut: RecordFields) -> Utterance:
        cut_id = parse_text(cut.get("id"), "id")
        name = cut_id.removeprefix("./")
        unlisted.discard(name)
        cut["id"] = key = prefix + key_from_text(cut_id)
        # As for lhotse, the tar's description counts. It may have another rate than the cut's.
        recording = recordings.get(name) or cut.get("recording")
        if isinstance(recording, dict):
            cut["recording"] = recording | {"id": key}  # It is no longer the whole original.
        source = sources.get(name) or refused_source(
            f"{cuts}:{line}: {cut_id} is not in {shard}", "Are these the cuts of this shard?"
        )
        line = line_in_audio(line, cuts, context)
        return lhotse.parse_recording_or_cut(line, cut, paths, context, shar_audio=source)

    with open_and_peek(cuts, context.inputs) as file:
        if error := foreign_file_error(file.head, cuts, may_be_features=False):
            raise error
        records = json_records(file, cuts, context)
        hint = repeated_key_hint(context)
        yield from utterances_of_records(records, parse, cuts, context, key_hint=hint)
    warn_of_unlisted(len(unlisted), shard, cuts, context)
