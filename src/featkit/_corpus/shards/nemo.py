"""NeMo's tarred corpora: shards of audio alone, beside a manifest that has all else.

    audio_0.tar, audio_1.tar, ...
    tarred_audio_manifest.json          a row for each utterance, with its `shard_id`
    sharded_manifests/manifest_0.json   the same rows, for one shard

A row's `audio_filepath` is the name of a member, of which it may be a cut. A shard holds a
recording once, so the converter calls the next cuts of a.wav `a-sub1.wav`, `a-sub2.wav` and so on.
"""

import contextlib
import dataclasses
import functools
import glob
import itertools
import json
import marshal
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from featkit._audio.sources import AudioSource
from featkit._corpus.folders import FolderListing
from featkit._corpus.manifests import dialects
from featkit._corpus.manifests.readers import json_records, utterances_of_records
from featkit._corpus.manifests.rows import ManifestRows
from featkit._corpus.reading import ReadingContext, has_extension, refused_source
from featkit._corpus.shards.members import (
    ListedShard,
    key_prefix,
    line_in_audio,
    repeated_key_hint,
    walk_tar,
    warn_of_unlisted,
)
from featkit._corpus.utterances import Utterance, Utterances
from featkit._errors import DataError
from featkit._io.file_types import (
    SHARD_MANIFEST_EXTENSIONS,
    PeekedInput,
    content_type_of,
    foreign_file_error,
    open_and_peek,
)
from featkit._io.inputs import Inputs
from featkit._io.record_values import parse_text
from featkit._io.records import RecordFields
from featkit._io.specifiers import from_bytes, to_bytes
from featkit._io.spool import SpooledBytes
from featkit._io.stores import read_bytes
from featkit._options.job import ManifestOptions

_SHARDED_FOLDER = "sharded_manifests"
_SHARD_NAME = re.compile(r"(?:.*[^0-9])?([0-9]{1,9})[^0-9]*\.(?:tar|tar\.gz|tgz)")
_JSON = r"\.jsonl?(?:\.gz)?"
_SHARDED_NAME = re.compile(rf"manifest(?:.*[^0-9])?([0-9]{{1,9}})[^0-9]*{_JSON}")
# To add to a corpus, the converter writes a new version of its manifest.
_WHOLE_NAME = re.compile(rf"tarred_audio_manifest(?:_version_([0-9]{{1,9}}))?{_JSON}")
_LATER_CUT = re.compile(r"-sub[0-9]+$")
_AUDIO_FIELD = "audio_filepath"
_AUDIO_PATH = re.compile(rb'"audio_filepath"\s*:\s*("(?:[^"\\]|\\.)*")')
_NOT_AUDIO = (".json", ".txt")  # lhotse's writer, which NeMo uses too, describes each member.
_DIALECT = dataclasses.replace(dialects.NEMO, name="NeMo's tarred corpus")
_ROWS_TO_TRY = 5  # of a manifest's first, to see whether they name files
_ROWS_PER_BLOCK = 4096  # that wait in the spool together

_NumberedRow = tuple[int, RecordFields]  # with its line


# Finding the files


def _names_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(name for name in os.listdir(folder or ".") if not name.startswith("._"))
    return []


def _by_number(folder: str, names: Iterable[str], pattern: re.Pattern[str]) -> dict[int, str]:
    """The paths of the names that match, by the number in each. Of several, the shortest counts."""
    matches = filter(None, map(pattern.fullmatch, sorted(names, key=len, reverse=True)))
    return {int(match[1] or 0): os.path.join(folder, match[0]) for match in matches}


def _shards_in(folder: str) -> dict[int, str]:
    """A folder's shards by number. NeMo calls them audio_N.tar, but others will do."""
    names = _names_in(folder)
    usual = [name for name in names if name.startswith("audio")]
    return _by_number(folder, usual, _SHARD_NAME) or _by_number(folder, names, _SHARD_NAME)


def _folder_of_shards(manifest: str, options: ManifestOptions) -> str:
    """Where the shards of a manifest are: in --audio-root, beside it, or beside its folder."""
    if os.path.isdir(options.audio_root):
        return options.audio_root
    folder = os.path.dirname(manifest)
    is_in_subfolder = os.path.basename(os.path.abspath(folder)).startswith(_SHARDED_FOLDER)
    if is_in_subfolder and not _shards_in(folder):
        return os.path.normpath(os.path.join(folder, os.pardir))
    return folder


def _first_paths(file: PeekedInput) -> list[str]:
    """The paths in the first few rows of a manifest of NeMo's, however its JSON is laid out."""
    paths = []
    if content_type_of(file.head) == "json" or has_extension(file.name, *SHARD_MANIFEST_EXTENSIONS):
        for match in itertools.islice(_AUDIO_PATH.finditer(file.head), _ROWS_TO_TRY):
            with contextlib.suppress(ValueError):
                paths.append(json.loads(from_bytes(match[1])))
    return paths


def is_tarred_manifest(file: PeekedInput, options: ManifestOptions) -> bool:
    """Whether this is a manifest of NeMo's whose rows name no files, and that has shards nearby.

    One whose shards have been unpacked beside it is read as any other manifest.
    """
    listed = _first_paths(file)
    if not listed:
        return False
    folder = _folder_of_shards(file.name, options)
    paths = [os.path.join(root, path) for path in listed for root in (folder, "")]
    with contextlib.suppress(UnicodeError):
        if any(os.path.exists(to_bytes(path)) for path in paths):
            return False
    shards = _shards_in(folder).values()
    if b'"shard_id"' in file.head or _WHOLE_NAME.fullmatch(os.path.basename(file.name)):
        return bool(shards)
    has_moved = "=" in options.audio_root  # Then its files are where that says.
    return not has_moved and any(os.path.basename(x).startswith("audio_") for x in shards)


class _CorpusFolder:
    """The manifests that stand beside some shards."""

    def __init__(self, folder: str, inputs: Inputs) -> None:
        self.folder = folder
        self._inputs = inputs
        self._names = _names_in(folder)
        self.shards = _shards_in(folder)
        self._has_usual_shards = any(name.startswith("audio_") for name in self._names)
        subfolder = os.path.join(folder, _SHARDED_FOLDER)
        self.sharded = _by_number(subfolder, _names_in(subfolder), _SHARDED_NAME)
        if not self.sharded and self._has_usual_shards:
            beside = _by_number(folder, self._names, _SHARDED_NAME)
            self.sharded = beside if beside and self._is_manifest(min(beside.values())) else {}

    @property
    def patterns(self) -> list[str]:
        """Patterns for all the files that have a say, also those that are not there yet."""
        beside = "*.json*" if self._has_usual_shards else "tarred_audio_manifest*"
        return [os.path.join(glob.escape(self.folder), x) for x in (beside, f"{_SHARDED_FOLDER}/*")]

    @functools.cached_property
    def whole(self) -> str | None:
        """The manifest of all the shards, if there is one."""
        if versions := _by_number(self.folder, self._names, _WHOLE_NAME):
            return versions[max(versions)]
        if self.sharded or not self._has_usual_shards:
            return None
        paths = (os.path.join(self.folder, x) for x in self._names if re.search(f"{_JSON}$", x))
        manifests = [path for path in paths if self._is_manifest(path)]
        if len(manifests) > 1:
            cause = f"{manifests[0]} and {manifests[1]} may both describe the shards beside them"
            raise DataError(cause, "Give the right manifest as AUDIO.")
        return manifests[0] if manifests else None

    def _is_manifest(self, path: str) -> bool:
        if not os.path.isfile(path):
            return False
        with open_and_peek(path, self._inputs) as file:
            return is_tarred_manifest(file, ManifestOptions())


def sharded_manifests_in(folder: FolderListing, options: ManifestOptions) -> list[str]:
    """The manifests of a folder such as `sharded_manifests`, whose shards are in another."""
    manifests = _by_number(folder.name, _names_in(folder.name), _SHARDED_NAME)
    if not (manifests and _shards_in(_folder_of_shards(min(manifests.values()), options))):
        return []
    return [manifests[number] for number in sorted(manifests)]


# Reading them


class _ShardRows:
    """The rows of one manifest, by shard. There may be millions, so they wait in the spool."""

    def __init__(self, file: PeekedInput, name: str, context: ReadingContext) -> None:
        self.path = file.name
        self.name = name
        self._blocks: dict[int, list[SpooledBytes]] = defaultdict(list)
        # NeMo's classic loader needs no shard_id. Such rows go to any shard that has their member.
        self.unplaced: dict[str, list[_NumberedRow]] = defaultdict(list)
        self.shards_to_come: set[int] = set()  # if all of them are to be read

        numbered = _SHARDED_NAME.fullmatch(os.path.basename(file.name))
        own_number = int(numbered[1]) if numbered else None
        rows = json_records(file, name, context)
        for number, run in itertools.groupby(rows, lambda row: row[1].get("shard_id", own_number)):
            if str(number).isdecimal():
                while block := list(itertools.islice(run, _ROWS_PER_BLOCK)):
                    self._blocks[int(number)].append(context.spool.record([marshal.dumps(block)]))
            else:
                for row in run:
                    self.unplaced[_LATER_CUT.sub("", _stem_in_row(row))].append(row)

    @property
    def shard_numbers(self) -> list[int]:
        return sorted(self._blocks)

    def of_shard(self, number: int, member_stems: Iterable[str]) -> Iterator[_NumberedRow]:
        for block in self._blocks.get(number, []):
            yield from marshal.loads(read_bytes(block, 0, block.size))
        for stem in member_stems if self.unplaced else ():
            yield from self.unplaced.pop(_LATER_CUT.sub("", stem), [])
        if self.shards_to_come == {number}:  # The last also gets the rows that no shard has taken.
            yield from itertools.chain.from_iterable(self.unplaced.values())
        self.shards_to_come.discard(number)


def _stem(path: str) -> str:
    """NeMo finds a member by this alone, so a shard may have .opus where its manifest has .wav."""
    return os.path.splitext(os.path.basename(path))[0]


def _stem_in_row(row: _NumberedRow) -> str:
    return _stem(str(row[1].get(_AUDIO_FIELD, "")))


class _AudioInShard(NamedTuple):
    position: int
    name: str
    source: AudioSource


def _list_members(shard: str, context: ReadingContext) -> dict[str, _AudioInShard]:
    """Return a shard's recordings by their stems."""
    members: dict[str, _AudioInShard] = {}
    for tar, member in walk_tar(shard, context):
        if member.name.lower().endswith(_NOT_AUDIO):
            continue
        stem = _stem(member.name)
        if stem in members:
            cause = f"{shard}: a manifest cannot tell {members[stem].name} from {member.name}"
            raise DataError(cause, "Make the shard again, with a name for each recording.")
        members[stem] = _AudioInShard(len(members), member.name, tar.source(member))
    return members


class TarredCorpora:
    """Pairs NeMo's shards and manifests, given either, for one reading of AUDIO."""

    def __init__(self, context: ReadingContext) -> None:
        self._context = context
        self._folders: dict[str, _CorpusFolder] = {}
        self._manifests: dict[str, _ShardRows] = {}

    def with_manifest(self, shard: str) -> ListedShard | None:
        """Return a shard with its manifest, or None if it is no part of a tarred corpus."""
        numbered = _SHARD_NAME.fullmatch(os.path.basename(shard))
        if not numbered:
            return None
        number = int(numbered[1])
        corpus = self._corpus_in(os.path.dirname(shard))
        if corpus.shards.get(number) != os.path.join(corpus.folder, numbered[0]):
            return None
        manifest = corpus.sharded.get(number) or corpus.whole
        if manifest:
            return self._listed(shard, number, manifest)
        if corpus.sharded:
            missing = os.path.join(os.path.dirname(min(corpus.sharded.values())), "manifest_")
            cause = f"{shard} has no manifest: {missing}{number}.json is missing"
            raise DataError(cause, "Copy or download it, or give the other manifests as AUDIO.")
        return None

    def shards_of(self, file: PeekedInput, name: str) -> list[ListedShard]:
        """Return the shards of an open manifest, which errors call `name`."""
        rows = self._manifests[file.name] = _ShardRows(file, name, self._context)
        folder = _folder_of_shards(file.name, self._context.options)
        shards = _shards_in(folder)
        self._refuse_missing(rows.shard_numbers, shards, folder, name)
        numbers = sorted(shards) if rows.unplaced else rows.shard_numbers
        rows.shards_to_come = set(numbers)
        return [self._listed(shards[number], number, file.name) for number in numbers]

    def _listed(self, shard: str, number: int, manifest: str) -> ListedShard:
        return ListedShard(shard, functools.partial(self._read, shard, number, manifest))

    def check_folders_are_whole(self) -> None:
        """Refuse a corpus that has been given by its folder, and lacks a shard."""
        for corpus in self._folders.values():
            if corpus.sharded:
                manifests = os.path.dirname(min(corpus.sharded.values()))
                self._refuse_missing(
                    sorted(corpus.sharded), corpus.shards, corpus.folder, manifests
                )
            if corpus.whole and not corpus.sharded.keys() >= corpus.shards.keys():
                rows = self._rows_of(corpus.whole)
                rows.shards_to_come = corpus.shards.keys() - corpus.sharded.keys()
                self._refuse_missing(rows.shard_numbers, corpus.shards, corpus.folder, corpus.whole)

    def _refuse_missing(
        self, numbers: Iterable[int], shards: dict[int, str], folder: str, place: str
    ) -> None:
        pattern = os.path.join(folder, "*.tar")
        for number in numbers:
            if number not in shards:
                missing = os.path.join(folder, f"audio_{number}.tar")
                hint = f"Copy or download it. To read only the shards at hand, give '{pattern}'."
                self._context.problems.add(f"{place}: the shard {missing} is missing", hint)
        self._context.problems.raise_if_any()

    def _corpus_in(self, folder: str) -> _CorpusFolder:
        if folder not in self._folders:
            self._folders[folder] = _CorpusFolder(folder, self._context.inputs)
            self._context.searches.patterns += self._folders[folder].patterns
        return self._folders[folder]

    def _rows_of(self, manifest: str) -> _ShardRows:
        if manifest not in self._manifests:
            with open_and_peek(manifest, self._context.inputs) as file:
                if error := foreign_file_error(file.head, manifest, may_be_features=False):
                    raise error
                self._manifests[manifest] = _ShardRows(file, manifest, self._context)
        return self._manifests[manifest]

    def _read(self, shard: str, number: int, manifest: str) -> Utterances:
        """Yield a shard's utterances in the order of its members, so that each is opened once."""
        context = self._context
        rows = self._rows_of(manifest)
        members = _list_members(shard, context)

        def member_of(record: RecordFields) -> _AudioInShard | None:
            stem = _stem(str(record.get(_AUDIO_FIELD)))
            return members.get(stem) or members.get(_LATER_CUT.sub("", stem))

        def position_of(row: _NumberedRow) -> int:
            member = member_of(row[1])
            return member.position if member else len(members)

        own_rows = sorted(rows.of_shard(number, members), key=position_of)
        unlisted = len(members) - len(set(map(position_of, own_rows)) - {len(members)})
        warn_of_unlisted(unlisted, shard, rows.name, context)

        context.dialect.note(_DIALECT.name)
        parser = ManifestRows(context, rows.path, _DIALECT, file_name=rows.name)
        prefix = key_prefix(context)
        # The members' names are the keys, as in any shard, unless --key-column names a field.
        has_key_column = context.options.key_column and not prefix
        unused_fields = () if has_key_column else _DIALECT.names_of("key")

        def parse(line: int, record: RecordFields) -> Utterance:
            if member := member_of(record):
                name, source = member.name, member.source
            else:
                name = parse_text(record.get(_AUDIO_FIELD), _AUDIO_FIELD)
                cause = f"{rows.name}:{line}: {name} is not in {shard}"
                source = refused_source(cause, "Is this the manifest of these shards?")
            record = {x: value for x, value in record.items() if x.lower() not in unused_fields}
            record[_AUDIO_FIELD] = prefix + name
            return parser.parse(line_in_audio(line, rows.name, context), record, source)

        if own_rows:
            hint = repeated_key_hint(context)
            yield from utterances_of_records(own_rows, parse, rows.name, context, key_hint=hint)
            parser.finish()
