"""A manifest of lhotse's cuts or features, a folder of Shar, or a live `CutSet`, as a table.

All records are parsed when the table is opened. So its keys, lengths, texts and speakers are known
before any matrix is read, and so are the cuts that cannot be read at all.
"""

import codecs
import contextlib
import functools
import itertools
import logging
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError, UsageError, raise_unless_skippable, with_location
from featkit._io import lhotse_records as fields
from featkit._io.file_types import PeekedInput, open_and_peek
from featkit._io.record_values import parse_text
from featkit._io.records import RecordFields, RecordFile, json_items, json_lines
from featkit._io.shar_names import refuse_gap_in_shar, shar_field_and_suffix, shar_sibling
from featkit._io.snapshots import file_changed_error, stamp_of_path
from featkit._io.specifiers import ASCII_SPACE, from_bytes
from featkit._io.text import InputProblems
from featkit._options.job import NO_COLUMN
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.corpus_tables import FoundFeatures, files_named_by, live_set_of
from featkit._tables.history import TableHistory, refuse_if_out_of_date
from featkit._tables.lhotse.cut_features import (
    CutFeatures,
    StoredStretch,
    as_float32_array,
    parse_features,
)
from featkit._tables.lhotse.lilcom_array import import_lilcom
from featkit._tables.lhotse.storage import (
    MOVED_HINT,
    FeatureStorage,
    ForbiddenCommand,
    UnreadableCut,
)
from featkit._tables.notes import EntryNotes
from featkit._tables.provenance import FrameFacts, FrameTiming, Provenance, options_checksum
from featkit._tables.stored import StoredArray

_log = logging.getLogger(__name__)

_FIELD_OF_LHOTSE = re.compile(rb'"(supervisions|tracks|feat_value|storage_type)"\s*:')
_FIELD_OF_AUDIO = re.compile(rb'"sources"\s*:')
_FIELD_OF_FEATURES = re.compile(r'"num_features"\s*:\s*"?[0-9]')
# A lone cuts.jsonl.gz does not make a folder Shar, since a data directory may have one too.
_FILE_OF_SHAR = re.compile(r"features(\.[0-9]+)?\.tar|cuts\.[0-9]+\.jsonl(\.gz)?")
_TAR_ENDINGS = (".tar", ".tar.gz", ".tgz")
_BLOCK_BYTES = 2**20
_WHITE_SPACE = re.compile(f"[{ASCII_SPACE}]+")
# lhotse's frames are centred, so none is lost at an edge. A manifest does not state their length.
_USUAL_TIMING = FrameTiming(0.01, 25.0, snip_edges=False)


def find_features(name: str, access: TableAccess) -> FoundFeatures | None:
    """If any cut has features, they are what is read. The cuts that have none are then bad."""
    if (items := live_set_of(name)) is not None:
        return _find_in_live_set(name, items, access)
    manifests = _manifests_of(name)
    if not manifests:
        return None
    with open_and_peek(manifests[0], access.inputs) as file:
        head = file.head
    if not _FIELD_OF_LHOTSE.search(head):
        return None
    in_shar = any(map(_features_beside, manifests))
    if not (in_shar or any(_lists_features(manifest, access) for manifest in manifests)):
        return None
    if os.path.isdir(name):
        refuse_gap_in_shar(manifests)
    return FoundFeatures(
        lambda relocate: LhotseCatalog(name, manifests, access, relocate),
        has_audio=bool(_FIELD_OF_AUDIO.search(head) or _shard_beside(manifests[0], "recording")),
    )


def _find_in_live_set(name: str, items: Any, access: TableAccess) -> FoundFeatures | None:
    """A pass over a lazy set may read all its audio, so there the first cut stands for all."""
    if fields.is_endless(items):
        raise UsageError(f"{name} is repeated without end", "Give the cuts without repeat().")
    for item in itertools.islice(items, 1) if items.is_lazy else items:
        if getattr(item, "has_features", hasattr(item, "storage_type")):
            return FoundFeatures(
                lambda relocate: LhotseCatalog(name, [], access, relocate),
                has_audio=getattr(item, "has_recording", False),
            )
    return None


def _manifests_of(name: str) -> list[str]:
    """The manifests that a name stands for: itself, those of a pattern, or those of Shar.

    Of features.N.tar, that is the cuts.N.jsonl.gz beside it.
    """
    if os.path.isdir(name):
        files = filter(_FILE_OF_SHAR.fullmatch, sorted(os.listdir(name)))
        paths = [os.path.join(name, file) for file in files]
    else:
        paths = files_named_by(name)
    manifests = (
        _cuts_beside(path) if path.endswith(".tar") else path
        for path in paths
        if _FILE_OF_SHAR.fullmatch(os.path.basename(path)) or not path.endswith(_TAR_ENDINGS)
    )
    return list(dict.fromkeys(manifests))


def _shard_beside(manifest: str, field: str) -> str | None:
    own_field, _ = shar_field_and_suffix(manifest) or ("", "")
    return shar_sibling(manifest, field) if own_field == "cuts" else None


def _cuts_beside(shard: str) -> str:
    if cuts := shar_sibling(shard, "cuts"):
        return cuts
    cause = f"{shard} is a shard of lhotse's Shar, but its cuts are not beside it"
    raise DataError(cause, "Put its cuts.N.jsonl.gz in the same folder.")


def _features_beside(manifest: str) -> str | None:
    tar = _shard_beside(manifest, "features")
    return tar if tar and tar.endswith(".tar") else None


def _lists_features(manifest: str, access: TableAccess) -> bool:
    """Search the text, which is many times faster than to parse it."""
    with contextlib.suppress(DataError), open_and_peek(manifest, access.inputs) as file:
        if _FIELD_OF_FEATURES.search(from_bytes(file.head)):
            return True
        lines = RecordFile(f"scp:{manifest}", "a cut", access.inputs, InputProblems(), file.stream)
        return any(_FIELD_OF_FEATURES.search(block) for _, block in lines.text())
    return False  # The reader of audio will explain the damage.


def _records_in(file: PeekedInput, access: TableAccess) -> Iterator[tuple[int, RecordFields]]:
    """lhotse writes JSON Lines, or to x.json one array."""
    lines = RecordFile(f"scp:{file.name}", "a cut", access.inputs, access.problems, file.stream)
    if not from_bytes(file.head).lstrip("\ufeff" + ASCII_SPACE).startswith("["):
        return json_lines(lines)
    blocks = iter(lambda: file.stream.read(_BLOCK_BYTES), b"")
    return json_items(codecs.iterdecode(blocks, "utf-8-sig", "surrogateescape"), lines, "[")


class _ListedCut(NamedTuple):
    file: str
    line: int
    features: CutFeatures | DataError
    text: str | None
    speaker: str | None
    has_excess_text: bool  # whether a supervision goes on beyond the cut


class LhotseCatalog(Catalog):
    """The records of `manifests`, or those of the live set that `name` carries."""

    def __init__(
        self,
        name: str,
        manifests: list[str],
        access: TableAccess,
        relocate: Callable[[str], str] = str,
    ) -> None:
        self.name = name
        self._access = access
        self._storage = FeatureStorage(access, relocate)
        self._cuts: dict[str, _ListedCut] = {}
        self._has_warned_of_text = False
        stamps_before = list(map(stamp_of_path, manifests))
        for manifest in manifests:
            self._read_manifest(manifest)
        if not manifests:
            for number, item in enumerate(live_set_of(name), 1):
                self._add(name, number, fields.plain_record(item))
        access.problems.raise_if_any()
        self._refuse_unknown_fields()

        addresses = (address for plan in self._plans() for address in plan.addresses())
        self._format_by_path: dict[str | None, str] = {}
        for address in addresses:
            if address.format == "lilcom":
                import_lilcom()  # to say that it is missing before any work
            self._format_by_path[address.path] = address.format
        own_files = [from_bytes(os.fsencode(manifest)) for manifest in manifests]
        access.files.pin(name, [*own_files, *filter(None, self._format_by_path)])
        if list(map(stamp_of_path, manifests)) != stamps_before:
            raise file_changed_error(name)  # The pinned files may belong to a newer manifest.
        archives = [path for path, form in self._format_by_path.items() if path and form == "kaldi"]
        for manifest in manifests:
            refuse_if_out_of_date(manifest, archives, access.problems)

        self.has_notes = any(x.text is not None or x.speaker for x in self._cuts.values())
        self._layouts = Counter(plan.layout for plan in self._plans())
        self._types = sorted({layout.type for layout in self._layouts} - {""})
        self.description = f"lhotse's {' and '.join(self._types) or 'features'}"

    def _read_manifest(self, manifest: str) -> None:
        self._storage.begin_manifest(manifest)
        tar = _features_beside(manifest)
        in_shar = self._storage.features_in_shar(tar) if tar else {}
        with open_and_peek(manifest, self._access.inputs) as file:
            for line, record in _records_in(file, self._access):
                # As in lhotse, a shard's features count even if they were added after its cuts.
                if features := in_shar.get(str(record.get("id"))):
                    record["features"] = features
                self._add(manifest, line, record)

    def _add(self, file: str, line: int, record: RecordFields) -> None:
        features: CutFeatures | DataError
        try:
            key = _key_of(record, line)
            supervisions = fields.supervisions_of(record)
            text, speaker = self._notes_of(supervisions)
            has_excess_text = bool(text) and fields.reach_beyond(supervisions, record)
            try:
                features = parse_features(record, self._storage, f"{file}:{line}: {key}")
            except UnreadableCut as error:
                features = DataError(error.message, error.hint)
        except ForbiddenCommand:
            return
        except DataError as error:
            problem = with_location(raise_unless_skippable(error), f"{file}:{line}")
            self._access.problems.add(problem.message, problem.hint)
            return
        cut = _ListedCut(file, line, features, text, speaker, has_excess_text)
        if (first := self._cuts.setdefault(key, cut)) is not cut:
            cause = f"{file}:{line}: {key} is at {first.file}:{first.line} too"
            self._access.problems.add(cause, "Give the cuts new ids, with modify_ids.", key)

    def _notes_of(self, supervisions: list[RecordFields]) -> EntryNotes:
        """The supervisions' texts in order, and their speaker if all have the same."""
        columns = self._access.columns
        texts = [fields.text_of(each, columns.text_column) for each in supervisions]
        present = [text for text in texts if text is not None]
        speakers = {fields.speaker_of(each, columns.speaker_column) for each in supervisions}
        speaker = speakers.pop() if len(speakers) == 1 else None
        return EntryNotes(
            " ".join(present) if present else None,
            _WHITE_SPACE.sub("_", speaker.strip()) or None if speaker else None,
        )

    def _refuse_unknown_fields(self) -> None:
        """A misspelt --text-column would otherwise give a pack with no text."""
        columns = self._access.columns
        for note, field in (("text", columns.text_column), ("speaker", columns.speaker_column)):
            notes = (getattr(cut, note) for cut in self._cuts.values())
            if field not in ("", NO_COLUMN) and all(each is None for each in notes):
                raise DataError(
                    f"{self.name}: no cut has a {note} in the field {field} of its supervisions",
                    f"Check --{note}-column. A field within another is written as custom.NAME.",
                )

    def _plans(self) -> Iterator[CutFeatures]:
        return (x.features for x in self._cuts.values() if isinstance(x.features, CutFeatures))

    # Keys and entries

    def keys(self) -> Iterable[str]:
        return self._cuts

    def __len__(self) -> int:
        return len(self._cuts)

    def entry(self, key: str) -> TableEntry:
        features = self._cuts[key].features
        where = self._where(key)
        if isinstance(features, DataError):
            return TableEntry.of(key, where, features)
        if isinstance(features, StoredStretch) and (path := features.address.path):
            where += f": {path}"
        return TableEntry(key, where, functools.partial(self._open, features))

    def with_frame_facts(self, entry: TableEntry, *, always: bool = False) -> TableEntry:
        """Jobs read through this. They get padded cuts as float32, like the others in the table."""
        if isinstance(self._cuts[entry.key].features, StoredStretch):
            return entry
        return entry._replace(opener=lambda: as_float32_array(entry.opener()))

    def _where(self, key: str) -> str:
        cut = self._cuts[key]
        return f"{cut.file}:{cut.line}: {key}"

    def _open(self, plan: CutFeatures) -> StoredArray:
        stored = plan.open(self._storage)
        timing = self._timing._replace(frame_seconds=plan.layout.frame_seconds)
        audio = plan.audio_rows()
        unpadded = audio.stop if audio.stop < plan.frames else None
        stored.facts = FrameFacts(timing, unpadded, leading=audio.start)
        return stored

    def notes(self, key: str) -> EntryNotes:
        cut = self._cuts[key]
        if cut.has_excess_text and not self._has_warned_of_text:
            self._has_warned_of_text = True
            _log.warning("the text of %s, and of any like it, goes beyond its features", key)
        return EntryNotes(cut.text, cut.speaker)

    def frames(self) -> NDArray[np.int64] | None:
        lengths = np.fromiter((plan.frames for plan in self._plans()), np.int64)
        return lengths if len(lengths) == len(self) else None

    def places(self) -> Iterator[str]:
        return iter(self._storage.listed_paths)

    def refused(self) -> Iterator[tuple[str, DataError]]:
        for key, cut in self._cuts.items():
            if isinstance(cut.features, DataError):
                yield key, with_location(cut.features, self._where(key))

    def missing(self) -> Iterator[tuple[str, DataError]]:
        yield from self.refused()
        errors: dict[str | None, DataError] = {}
        for path in filter(None, self._format_by_path):
            try:
                self._access.inputs.guard(self._access.files.stat_and_pin(path), path)
            except OSError as error:
                errors[path] = DataError(f"{path}: {error.strerror}", MOVED_HINT)
        for key, cut in self._cuts.items() if errors else ():
            addresses = cut.features.addresses() if isinstance(cut.features, CutFeatures) else ()
            if lost := [errors[address.path] for address in addresses if address.path in errors]:
                yield key, with_location(lost[0], self._where(key))

    def stamp(self) -> int:
        checksum = 0
        for key, cut in self._cuts.items():
            frames = cut.features.frames if isinstance(cut.features, CutFeatures) else None
            checksum = zlib.crc32(ascii((key, frames, cut.text, cut.speaker)).encode(), checksum)
        return checksum

    # How the features were made

    @functools.cached_property
    def _recorded(self) -> TableHistory:
        """What featkit has recorded beside the archives, if the cuts are from --write-cuts."""
        is_in_archives = set(self._format_by_path.values()) == {"kaldi"}
        is_unchanged = all(isinstance(plan, StoredStretch) for plan in self._plans())
        return TableHistory(
            filter(None, self._format_by_path) if is_in_archives and is_unchanged else ()
        )

    @functools.cached_property
    def _timing(self) -> FrameTiming:
        """That of the first cut."""
        provenance = self._recorded.provenance
        timing = (provenance and provenance.timing) or _USUAL_TIMING
        for layout in self._layouts:
            return timing._replace(frame_seconds=layout.frame_seconds)
        return timing

    def _read_history(self) -> TableHistory:
        provenance = self._recorded.provenance
        if provenance is None:
            options = options_checksum(sorted(map(tuple, self._layouts)))
            provenance = Provenance(options, features=" and ".join(self._types))
        elif provenance.padding:  # The cuts end where the front end's padding starts.
            provenance = provenance.changed_by("slice")
        is_padded = any(len(plan.audio_rows()) < plan.frames for plan in self._plans())
        provenance = provenance._replace(
            timing=self._timing, padding="recorded" if is_padded else ""
        )
        has_one_shift = len({layout.frame_seconds for layout in self._layouts}) < 2
        history = TableHistory.stated(provenance, is_uniform=has_one_shift and not is_padded)
        history.front_ends = self._recorded.front_ends
        return history


def _key_of(record: RecordFields, line: int) -> str:
    """A cut's id. Features have none, so theirs is made of the recording, channel and start."""
    if "storage_type" not in record:
        return parse_text(fields.required(record, "id"), "id")
    if record.get("recording_id") in (None, "", "None"):  # as for the features of a cut
        return f"features-{line}"
    key = parse_text(record["recording_id"], "recording_id")
    if type(channel := record.get("channels")) is int and channel:
        key += f"-{channel}"
    if milliseconds := round(1000 * fields.number(record, "start")):
        key += f"-{milliseconds:09d}"
    return key
