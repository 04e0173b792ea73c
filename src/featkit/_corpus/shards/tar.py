"""Tar shards, as WebDataset and WeNet have them: KEY.wav beside KEY.txt or KEY.json.

The two disagree about dots. WeNet ends a key at the last dot of a name, so `talk.1.wav` and
`talk.2.wav` are two utterances. WebDataset ends it at the first, so `a.audio.wav` and `a.meta.json`
are two *fields* of the one *sample* `a`. A shard does not say which it follows, so the names tell:

- a *stem* is a name without its last extension, and notes always belong to audio of the same stem;
- where a name with dots has such a pair, as in WeNet, the dots in its sample are parts of keys;
- in any other sample, all notes belong to all the audio. A field never starts with a digit.
"""

import json
import os
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from featkit import _limits as limits
from featkit._audio.sources import AudioSource
from featkit._corpus.manifests.fields import ManifestColumns
from featkit._corpus.reading import ReadingContext, UnsupportedUtterance, key_from_text
from featkit._corpus.shards.members import OpenTar, key_prefix, repeated_key_hint
from featkit._corpus.utterances import Annotations, Utterance, Utterances
from featkit._errors import DataError, EntryError, with_location
from featkit._io.cursor import StreamCursor
from featkit._io.file_types import AUDIO_EXTENSIONS, PeekedInput
from featkit._io.records import check_json_depth, describe_json_error
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore
from featkit._io.tar import tar_members
from featkit._options.job import ManifestOptions

_DIALECT = "WebDataset"
_NOTES_EXTENSIONS = (".txt", ".json")
_SHARD_METADATA = re.compile(r"__[^/]*__(/|$)")  # WebDataset passes over such members.
_NEMO_SHARD = re.compile(r"\baudio_[0-9]+\.tar\b")
_MAX_FIELDS = 32  # of notes in one sample. More such names are keys with a common start.
# The most utterances that may wait for their notes, and the most audio that they may bring along.
_MAX_WAITING = 100_000
_MAX_WAITING_BYTES = 2**25
_TOO_FAR_BEHIND = "it stands too far behind its audio"
_SORT_HINT = "Make the shard with tar --sort=name, or give it as a file without gzip."


def utterances(file: PeekedInput, shard: AudioSource, context: ReadingContext) -> Utterances:
    """Yield an utterance for each member that is audio, with the notes that stand beside it."""
    tar = OpenTar(file, shard, context, streams=bool(context.is_streaming_audio))
    context.dialect.note(_DIALECT)
    matcher = _NotesMatcher(context, tar.name)
    for member in tar.members():
        stem, extension = os.path.splitext(key_from_text(member.name))
        extension = extension.lower()
        try:
            if _SHARD_METADATA.match(member.name):
                context.other_files[extension] += 1
            elif extension in _NOTES_EXTENSIONS:
                text = tar.text(member) if context.wants_notes else None
                matcher.add_notes(stem, extension, text)
            elif extension in AUDIO_EXTENSIONS or tar.starts_as_audio(member):
                matcher.add_audio(stem, extension, tar.source(member))
            else:
                matcher.add_other(stem, extension)
        except DataError as error:
            raise tar.blame(member, error) from None
        yield from matcher.release(current_stem=stem)
    yield from matcher.finish()


def contents(
    file: PeekedInput, first: int, options: ManifestOptions, spool: Spool
) -> Iterator[tuple[int, ByteStore]]:
    """Yield the offset and the data of each member, from the offset `first` on."""
    cursor = StreamCursor(file.stream, spool)
    for member in tar_members(cursor, file.name):
        if member.offset >= first:
            try:
                yield member.offset, cursor.take(member.size)[0]
            except DataError as error:
                raise with_location(error, file.name) from None


# Which members belong together


def _split_at_first_dot(stem: str) -> tuple[str, str]:
    """`d.1/a.audio` gives the sample `d.1/a` and the field `audio`."""
    dot = stem.find(".", stem.rfind("/") + 2)  # A dot that starts a name ends no key.
    return (stem, "") if dot < 0 else (stem[:dot], stem[dot + 1 :])


def _may_be_field(name: str) -> bool:
    return name[:1].isalpha() or name.startswith("_")


@dataclass(repr=False, eq=False, slots=True)
class _DottedMembers:
    """Those members of one sample whose stems have dots."""

    audio_count: int = 0
    field_stems: list[str] = field(default_factory=list)  # of the notes that may be fields
    other_stems: set[str] = field(default_factory=set)  # of what is neither audio nor notes
    has_pair: bool = False  # of audio and notes with the same stem

    @property
    def shared_stems(self) -> list[str]:
        are_keys = self.has_pair or len(self.field_stems) > _MAX_FIELDS
        return [] if are_keys else self.field_stems


class _MemberNames:
    """The names that a shard has shown so far, and what follows from them."""

    def __init__(self) -> None:
        self.audio: dict[str, str] = {}  # the first extension of each stem
        self.notes: dict[str, str] = {}  # the last extension of each stem
        self._others: set[str] = set()
        self._dotted: dict[str, _DottedMembers] = {}  # by sample
        self._samples_with_field = Counter[str]()

    def add_audio(self, stem: str, extension: str) -> None:
        self.audio.setdefault(stem, extension)
        sample, field_name = _split_at_first_dot(stem)
        if field_name:
            dotted = self._dotted.setdefault(sample, _DottedMembers())
            dotted.audio_count += 1
            dotted.has_pair |= stem in self.notes

    def add_notes(self, stem: str, extension: str) -> None:
        sample, field_name = _split_at_first_dot(stem)
        if field_name and stem not in self.notes:
            dotted = self._dotted.setdefault(sample, _DottedMembers())
            dotted.has_pair |= stem in self.audio
            if _may_be_field(field_name):
                dotted.field_stems.append(stem)
                self._samples_with_field[field_name] += 1
        self.notes[stem] = extension

    def add_other(self, stem: str) -> None:
        sample, field_name = _split_at_first_dot(stem)
        if not field_name:
            self._others.add(stem)
        elif _may_be_field(field_name):
            self._dotted.setdefault(sample, _DottedMembers()).other_stems.add(stem)

    def count_audio(self, sample: str) -> int:
        dotted = self._dotted.get(sample)
        return (sample in self.audio) + (dotted.audio_count if dotted else 0)

    def key_of(self, stem: str) -> str:
        """The key of audio: its sample's if it is the one field of audio there, else its stem."""
        sample, field_name = _split_at_first_dot(stem)
        if not _may_be_field(field_name) or self.count_audio(sample) > 1:
            return stem
        dotted = self._dotted[sample]
        has_undotted = sample in self.notes or sample in self._others
        has_fields = has_undotted or dotted.shared_stems or dotted.other_stems - {stem}
        return sample if has_fields and not dotted.has_pair else stem

    def shared_stems(self, stem: str) -> list[str]:
        """The stems of the notes that are fields of the same sample."""
        dotted = self._dotted.get(_split_at_first_dot(stem)[0])
        return dotted.shared_stems if dotted else []

    def notes_have_audio(self, stem: str) -> bool:
        sample, field_name = _split_at_first_dot(stem)
        if stem in self.audio or not field_name:
            return stem in self.audio or self.count_audio(sample) > 0
        # A second transcript that no other sample has is that of an utterance whose audio is lost.
        is_second_text = self.notes[stem] == self.notes.get(sample) == ".txt"
        if is_second_text and self._samples_with_field[field_name] == 1 and len(self.audio) > 1:
            return False
        return stem in self.shared_stems(stem) and self.count_audio(sample) > 0


# Giving the notes to the audio


class _AudioMember(NamedTuple):
    stem: str
    extension: str
    source: AudioSource


class _NotesFile(NamedTuple):
    name: str  # as WebDataset calls the field: "txt", "meta.json"
    notes: Annotations


class _NotesMatcher:
    """Gives each utterance its key, and the text and the speaker from the members of its sample.

    A member may stand far from its notes, before or after them, since tar keeps the order of a
    folder. So utterances wait here for as long as memory allows, if the job wants notes or their
    keys depend on other members.
    """

    def __init__(self, context: ReadingContext, shard_name: str) -> None:
        self._context = context
        self._shard_name = shard_name
        self._key_prefix = key_prefix(context)
        self._repeat_hint = repeated_key_hint(context)
        self._names = _MemberNames()
        self._waiting: deque[_AudioMember] = deque()
        self._waiting_bytes = 0  # of the audio that they bring along
        self._notes: dict[str, list[_NotesFile]] = {}  # by stem, while some audio may need them
        self._notes_characters = 0
        self._asked_for: set[str] = set()  # the stems whose notes an utterance has had, if any
        self._columns_by_names: dict[tuple[str, ...], ManifestColumns] = {}
        self._has_reported_text = False

    def add_audio(self, stem: str, extension: str, source: AudioSource) -> None:
        self._names.add_audio(stem, extension)
        self._waiting.append(_AudioMember(stem, extension, source))
        if source.spooled:
            self._waiting_bytes += source.size

    def add_other(self, stem: str, extension: str) -> None:
        self._names.add_other(stem)
        self._context.other_files[extension] += 1

    def add_notes(self, stem: str, extension: str, text: str | None) -> None:
        """Take a .txt or .json member. Its `text` is None if the job wants no notes."""
        self._names.add_notes(stem, extension)
        if text is None:
            return
        if stem in self._asked_for and stem in self._names.audio:
            raise DataError(_TOO_FAR_BEHIND, _SORT_HINT)
        if self._notes_characters > limits.TAR_TEXT_CHARACTERS:
            cause = f"over {limits.TAR_TEXT_CHARACTERS} characters of text wait for their audio"
            raise DataError(cause, "Make the shard with tar --sort=name, or make smaller shards.")
        notes = Annotations(text) if extension == ".txt" else self._notes_of_json(text)
        _, field_name = _split_at_first_dot(stem)
        file = _NotesFile(f"{field_name}{extension}".lstrip("."), notes)
        self._notes.setdefault(stem, []).append(file)
        self._notes_characters += _count_characters(file)

    def release(self, current_stem: str | None) -> Utterances:
        """Yield the utterances that need not or cannot wait, or with no `current_stem` all.

        Those of the sample that has just been read from always wait, as its notes may be next.
        """
        while self._waiting:
            oldest = self._waiting[0]
            if current_stem is not None and self._must_wait(oldest.stem, current_stem):
                return
            self._waiting.popleft()
            if oldest.source.spooled:
                self._waiting_bytes -= oldest.source.size
            notes = self._take_notes(oldest.stem) if self._context.wants_notes else None
            key = self._key_prefix + self._names.key_of(oldest.stem)
            if self._key_prefix and oldest.extension != self._names.audio[oldest.stem]:
                key += oldest.extension  # a.flac after a.wav
            if self._context.claim_key(key, self._shard_name, hint=self._repeat_hint):
                yield Utterance(key, oldest.source, None, None, notes)

    def finish(self) -> Utterances:
        """Yield all that still wait, and a failing utterance for each notes file with no audio."""
        yield from self.release(current_stem=None)
        names, context = self._names, self._context
        if not names.audio:
            hint = "A shard has KEY.wav, or audio of another type, beside KEY.txt or KEY.json."
            raise DataError(f"there is no audio in {self._shard_name}", hint)
        if not names.notes and _NEMO_SHARD.search(self._shard_name):
            context.warn_once(
                "no manifest",
                f"{self._shard_name} is named as NeMo's shards are, but no manifest is beside it. "
                "Each member is read whole, with no offsets and no text.",
            )
        without_audio = [stem for stem in names.notes if not names.notes_have_audio(stem)]
        if late := self._notes.keys() - self._asked_for - set(without_audio):
            stem = min(late)
            place = f"{self._shard_name}: {stem}{names.notes[stem]}"
            raise EntryError(f"{place}: {_TOO_FAR_BEHIND}", _SORT_HINT)
        # A text without audio is a loss only where others come in pairs. Else it may be a README.
        has_pairs = len(without_audio) < len(names.notes)
        for stem in without_audio:
            key, extension = self._key_prefix + stem, names.notes[stem]
            if not has_pairs:
                context.other_files[extension] += 1
            elif context.claim_key(key, self._shard_name, hint=self._repeat_hint):
                error = UnsupportedUtterance(f"has a {extension} file, but no audio")
                yield error.for_key(key).as_utterance(self._shard_name)

    def _must_wait(self, stem: str, current_stem: str) -> bool:
        if not (self._context.wants_notes or _may_be_field(_split_at_first_dot(stem)[1])):
            return False
        has_room = (
            len(self._waiting) <= _MAX_WAITING
            and self._waiting_bytes <= _MAX_WAITING_BYTES
            and self._notes_characters <= limits.TAR_TEXT_CHARACTERS
        )
        if has_room or stem == current_stem:
            return True
        sample, _ = _split_at_first_dot(stem)
        is_current_sample = sample == _split_at_first_dot(current_stem)[0]
        return is_current_sample and self._names.count_audio(sample) <= _MAX_FIELDS

    def _take_notes(self, stem: str) -> Annotations | None:
        """Return the notes for an utterance that is being released."""
        sample, _ = _split_at_first_dot(stem)
        is_only_audio = self._names.count_audio(sample) == 1
        own: list[_NotesFile] = []
        fields: list[_NotesFile] = []
        self._asked_for.add(stem)
        for other in dict.fromkeys([stem, sample, *self._names.shared_stems(stem)]):
            files = self._notes.get(other)
            if files is None:
                continue
            self._asked_for.add(other)
            (own if other in (stem, sample) else fields).extend(files)
            if is_only_audio or other == stem != sample:  # No other audio shares these.
                self._notes_characters -= sum(map(_count_characters, self._notes.pop(other)))
        if not (own or fields):
            return None
        if len(own) == 1 and not fields:  # as in nearly every shard
            self._report_text(own[0], is_own=True)
            return own[0].notes
        speaker = next(filter(None, (file.notes.speaker for file in own + fields)), None)
        return Annotations(self._choose_text(own, fields), speaker)

    def _choose_text(self, own: list[_NotesFile], fields: list[_NotesFile]) -> str | None:
        """Take KEY.txt, else a text in JSON, else the one KEY.FIELD.txt, unless one is named."""
        chosen = self._context.options.text_column
        with_text = [file for file in own + fields if file.notes.text is not None]
        in_json = [file for file in with_text if file.name.endswith("json")]
        own_texts = [file for file in own if file.name.endswith("txt")]
        field_texts = [file for file in fields if file.name.endswith("txt")]
        if chosen:
            named = [file for file in with_text if file.name == chosen]
            candidates = named or in_json or own_texts
        else:
            candidates = own_texts or in_json or (field_texts if len(field_texts) == 1 else [])
        if candidates:
            self._report_text(candidates[0], is_own=candidates[0] in own)
            return candidates[0].notes.text
        if field_texts and not chosen:
            names = " and ".join(file.name for file in field_texts)
            self._context.warn_once(
                "several texts",
                f"{self._shard_name} has the texts {names}, so none is taken. "
                f"Choose one, as in --text-column {field_texts[0].name}.",
            )
        return None

    def _report_text(self, file: _NotesFile, *, is_own: bool) -> None:
        """Tell the summary of the first .txt that is used. JSON's names are told as it is read."""
        if not self._has_reported_text and file.name.endswith("txt"):
            self._has_reported_text = True
            name = "KEY.txt" if is_own else f"KEY.{file.name}"
            self._context.dialect.note(_DIALECT, {"text": name})

    def _notes_of_json(self, text: str) -> Annotations:
        record = parse_json_member(text)
        if not isinstance(record, dict):
            return Annotations()
        names = tuple(record)
        if names not in self._columns_by_names:
            self._columns_by_names.clear()  # Nearly every shard has one set of names.
            columns = ManifestColumns(names, self._context.options, strict=False)
            self._context.dialect.note(_DIALECT, columns.used("text", "speaker"))
            self._columns_by_names[names] = columns
        return self._columns_by_names[names].notes(record)


def parse_json_member(text: str) -> object:
    try:
        value = json.loads(text)
        check_json_depth(value, text)
    except (ValueError, RecursionError) as error:
        raise DataError(describe_json_error(error)) from None
    return value


def _count_characters(file: _NotesFile) -> int:
    return len(file.notes.text or "") + len(file.notes.speaker or "")
