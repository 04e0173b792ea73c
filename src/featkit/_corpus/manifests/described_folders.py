"""Folders of audio that a metadata file describes: Hugging Face's audio folders, and LJSpeech.

The utterances are those that the metadata lists, with its text and speakers. Their keys and their
order are those of any other folder. The functions are rows of `_folder_forms` in `forms.py`.
"""

import os
import re
from dataclasses import replace

from featkit._audio.sources import AudioSource
from featkit._corpus.folders import FolderListing
from featkit._corpus.manifests.dialects import AUDIO_FOLDER, LJSPEECH, Dialect
from featkit._corpus.manifests.headerless import ljspeech_layout
from featkit._corpus.manifests.readers import read_manifest, utterances_of_records
from featkit._corpus.manifests.rows import ManifestRows
from featkit._corpus.reading import ReadingContext, key_from_text
from featkit._corpus.utterances import Utterance, Utterances
from featkit._io.file_types import open_and_peek
from featkit._io.records import split_lines
from featkit._io.specifiers import from_bytes, to_bytes
from featkit._options.job import ManifestOptions

_METADATA_NAMES = ("/metadata.csv", "/metadata.jsonl", "/metadata.parquet")
_FILE_NAME_FIELD = re.compile(r"\b(audio_)?file[_ ]name\b", re.IGNORECASE)
_HEAD_BYTES = 2**14
# As `datasets` reads such a folder: each row is a whole file, whatever other columns it has.
_WHOLE_FILES = replace(
    AUDIO_FOLDER,
    only_own=("key", "start", "end", "stop", "channel", "opts"),
    folders=("manifest",),
    may_have_other_times=False,
)


def is_audio_folder(folder: FolderListing, options: ManifestOptions) -> bool:
    """Whether every audio file lies at or below a metadata file that has a `file_name`."""
    places = tuple(path.rpartition("/")[0] + "/" for path in _metadata_files(folder))
    return bool(folder.audio_files) and all(x.startswith(places) for x in folder.audio_files)


def read_audio_folder(folder: FolderListing, context: ReadingContext) -> Utterances:
    return _read_described(folder, _metadata_files(folder), _WHOLE_FILES, "", context)


def is_ljspeech(folder: FolderListing, options: ManifestOptions) -> bool:
    path = folder.path("metadata.csv")
    layout = ljspeech_layout(_first_lines(path), path, "")
    return bool(layout and _first_filled_line(path).count("|") in (1, 2))


def read_ljspeech(folder: FolderListing, context: ReadingContext) -> Utterances:
    metadata = from_bytes(os.fsencode(folder.path("metadata.csv")))
    return _read_described(folder, [metadata], LJSPEECH, "wavs/", context)


def _metadata_files(folder: FolderListing) -> list[str]:
    """There is one at the top, or one in the folder of each split."""
    named = sorted(path for path in folder.files if path.endswith(_METADATA_NAMES))
    return [path for path in named if _FILE_NAME_FIELD.search(_where_columns_are_named(path))]


def _where_columns_are_named(path: str) -> str:
    """Return a file's first line, or Parquet's footer."""
    if not path.endswith(".parquet"):
        return _first_filled_line(path)
    if not _is_readable(path):
        return ""
    with open(to_bytes(path), "rb") as file:
        footer_end = file.seek(max(0, os.fstat(file.fileno()).st_size - 8))
        file.seek(max(0, footer_end - int.from_bytes(file.read(4), "little")))
        return re.sub(rb"\W", b" ", file.read(_HEAD_BYTES)).decode()


def _is_readable(path: str) -> bool:
    return os.path.isfile(to_bytes(path)) and os.access(to_bytes(path), os.R_OK)


def _first_lines(path: str) -> list[str]:
    """A file that cannot be read describes nothing."""
    if not _is_readable(path):
        return [""]
    with open(to_bytes(path), "rb") as file:
        return split_lines(from_bytes(file.read(_HEAD_BYTES)).removeprefix("\ufeff"))


def _first_filled_line(path: str) -> str:
    return next((line for line in _first_lines(path) if line.strip()), "")


def _read_described(
    folder: FolderListing,
    metadata_files: list[str],
    dialect: Dialect,
    audio_subfolder: str,
    context: ReadingContext,
) -> Utterances:
    top = from_bytes(os.fsencode(folder.name))
    has_keys_from_paths = context.options.key_column.lower() == "path"
    hint = "--key-column path keys the files by their paths."
    context.is_manifest = True
    utterances: list[Utterance] = []
    for metadata in metadata_files:
        prefix = ""
        if has_keys_from_paths:
            subfolder = metadata.removeprefix(top).lstrip("/").rpartition("metadata.")[0]
            prefix = key_from_text(subfolder + audio_subfolder)
        path = os.fsdecode(to_bytes(metadata))
        read = _read_parquet if path.endswith(".parquet") else read_manifest
        for utterance in read(path, context.for_another_list(), dialect):
            if context.claim_key(prefix + utterance.key, path, hint=hint):
                utterances.append(_in_folder(utterance, prefix + utterance.key))

    listed = {os.path.normpath(x.source.name) for x in utterances}
    unlisted = sorted(x for x in folder.audio_files if os.path.normpath(x) not in listed)
    if unlisted and not (context.problems.count or context.options.audio_root):
        context.warn_once(
            "unlisted audio",
            f"{folder.name}: its metadata does not list {len(unlisted)} of its audio files, "
            f"such as {unlisted[0]}, and so they are left out",
        )
    folder.count_others({*folder.audio_files, *metadata_files}.difference(unlisted), context)
    return iter(sorted(utterances, key=lambda utterance: to_bytes(utterance.key)))


def _read_parquet(path: str, context: ReadingContext, dialect: Dialect) -> Utterances:
    from featkit._corpus.shards.parquet import open_table  # Other folders need none of it.

    rows = ManifestRows(context, path, dialect, file_name=path)
    with open_and_peek(path, context.inputs) as file:
        table_rows = open_table(file, context.options).rows(AudioSource(path))
        records = ((row.number, row.fields) for row in table_rows)
        yield from utterances_of_records(records, rows.parse, path, context)
    rows.finish()


def _in_folder(utterance: Utterance, key: str) -> Utterance:
    """Later errors name the folder, and a line's number would mean nothing there."""
    segment = utterance.segment and utterance.segment._replace(key=key, line=0)
    return utterance._replace(key=key, source=utterance.source._replace(line=0), segment=segment)
