"""Which field of a record holds what, whichever toolkit named it, and the checking of its value.

featkit looks for a few "roles" in a record, such as its audio, its text and its start. An option
such as --text-column names the field for a role. Otherwise the field is guessed from its name.
"""

import functools
import re
from collections.abc import Container, Iterable
from typing import Any

from featkit._corpus.reading import key_from_text
from featkit._corpus.utterances import Annotations
from featkit._errors import DataError
from featkit._io.records import RecordFields
from featkit._options.declare import as_flag
from featkit._options.job import NO_COLUMN, ManifestOptions

NEMO_AUDIO_NAMES = ("audio_filepath", "audio_filename")
# The usual names of each role's field. The first that a record has counts. docs/corpora.md lists
# them, and a test keeps that list current.
COLUMN_NAMES = {
    "key": ("id", "key", "utt_id", "utterance_id"),
    "audio": (
        *NEMO_AUDIO_NAMES,
        *("wav", "audio", "audio_path", "wav_path", "path", "file", "file_name"),
    ),
    "text": ("text", "txt", "sentence", "wrd", "words", "transcription", "transcript"),
    "speaker": ("speaker", "speaker_id", "spk_id", "spk", "client_id"),
    "start": ("offset", "start", "start_time", "begin", "begin_time"),
    "end": ("end", "end_time"),  # in seconds
    "stop": ("stop",),  # SpeechBrain's end, in samples
    "duration": ("duration",),
    "channel": ("channel", "channel_selector"),
    "opts": ("wav_opts",),  # SpeechBrain's options for reading, which are refused
}
# NeMo's clips may carry the times at which they were cut from something else. Only `offset` cuts.
_NEMO_COLUMN_NAMES = COLUMN_NAMES | {"start": ("offset",), "end": (), "stop": ()}

NUMBER = re.compile(r"[-+]?([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
NUMBER_LIMIT = 1e15  # No time or count is so large.
# JSON can spell what no file can hold: NUL, and surrogates that do not stand for a byte.
_UNWRITABLE_CHARACTER = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_MAX_NAMES_SHOWN = 30
_MAX_VALUE_SHOWN = 60


class ManifestColumns:
    """The field of each role, for records that have these `names`.

    An option may name a field within another, as in `--text-column custom.texts.0`. If it names
    one that the records lack, that is an error, unless `strict` is false.
    """

    def __init__(
        self, names: Iterable[str], options: ManifestOptions, *, strict: bool = True
    ) -> None:
        self.names = list(names)
        self.options = options
        # Where two names differ only in their spelling, the first counts.
        self._by_normal_name = {normal_name(name): name for name in reversed(self.names)}
        is_nemo = not self._by_normal_name.keys().isdisjoint(NEMO_AUDIO_NAMES)

        # For each role, a field and then any fields within it. Empty if the records have none.
        self._paths: dict[str, tuple[str, ...]] = {}
        for role, usual_names in (_NEMO_COLUMN_NAMES if is_nemo else COLUMN_NAMES).items():
            chosen = getattr(options, f"{role}_column", "")
            if chosen:
                self._paths[role] = self._path_of_chosen(role, chosen, strict)
            else:
                self._paths[role] = self._path_of_usual(usual_names)

    def _path_of_usual(self, usual_names: Iterable[str]) -> tuple[str, ...]:
        for name in usual_names:
            if name in self._by_normal_name:
                return (self._by_normal_name[name],)
        return ()

    def _path_of_chosen(self, role: str, chosen: str, strict: bool) -> tuple[str, ...]:
        known = self._by_normal_name
        if chosen == NO_COLUMN and chosen not in known:
            return ()
        # A dot leads into a field, unless it is part of a field's own name.
        outer, *inner = [chosen] if normal_name(chosen) in known else chosen.split(".")
        if normal_name(outer) in known:
            return (known[normal_name(outer)], *inner)
        if strict:
            raise self.missing_column_error(f"{chosen}, the {as_flag(role + '_column')}")
        return ()

    def has(self, role: str) -> bool:
        return bool(self._paths[role])

    def name(self, role: str) -> str:
        """Return the name of the role's field, such as `audio.path`, or "" if it has none."""
        return ".".join(self._paths[role])

    def names_in_use(self, except_for: Container[str] = ()) -> list[str]:
        """Return the outermost fields of all the roles, except for some roles."""
        return [path[0] for role, path in self._paths.items() if path and role not in except_for]

    def get(self, record: RecordFields, role: str) -> Any:
        """Return the role's value as the record has it, or None."""
        path = self._paths[role]
        value: Any = record if path else None
        for name in path:
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def text(self, record: RecordFields, role: str) -> str | None:
        """Return the role's value as text. Of a list, as LibriHeavy has, the first item counts."""
        value = self.get(record, role)
        if isinstance(value, list) and value:
            value = value[0]
        return None if value is None else parse_text(value, self.name(role))

    def notes(self, record: RecordFields) -> Annotations:
        return make_notes(self.text(record, "text"), self.text(record, "speaker"))

    def missing_column_error(self, what: str, hint: str = "") -> DataError:
        present = ", ".join(self.names[:_MAX_NAMES_SHOWN])
        return DataError(f"it has no {what}, but only {present}", hint)


def normal_name(name: str) -> str:
    """Return the spelling in which names are compared: `Speaker ID` gives `speaker_id`."""
    return re.sub("[ -]+", "_", name.strip().lower())


@functools.lru_cache(maxsize=64)
def has_audio_column(names: tuple[str, ...], chosen: str) -> bool:
    """Whether one of these names is the `chosen` --audio-column, or if that is "" a usual one."""
    outer, _, _ = chosen.partition(".")
    wanted = (normal_name(chosen), normal_name(outer)) if chosen else COLUMN_NAMES["audio"]
    return not set(map(normal_name, names)).isdisjoint(wanted)


def make_notes(text: str | None, speaker: str | None) -> Annotations:
    """A speaker must do as a key in utt2spk, so its spaces are replaced. A blank one is none."""
    speaker_key = key_from_text(speaker.strip()) if speaker else ""
    return Annotations(text, speaker_key or None)


# Values. Each function takes what JSON or a cell holds, and the field's name for its errors.


def parse_text(value: object, name: str) -> str:
    """Return a string, or the digits of an integer."""
    if type(value) is str and (value.isprintable() or not _UNWRITABLE_CHARACTER.search(value)):
        return value
    if type(value) is int:
        return str(value)
    raise DataError(f"its {name} is {_shown(value)}, which is not text")


def parse_number(value: Any, name: str, *, has_decimal_commas: bool = False) -> float | None:
    """Return a finite number, or None for a field that is missing or empty."""
    if value is None or value == "":
        return None
    if type(value) is str:
        with_point = value.replace(",", ".")
        if NUMBER.fullmatch(with_point):
            if with_point != value and not has_decimal_commas:
                hint = "Write decimals with a point, and no commas."
                raise DataError(f"its {name} is '{value}', which is not a number", hint)
            value = float(with_point)
    if type(value) not in (int, float) or not -NUMBER_LIMIT < value < NUMBER_LIMIT:
        raise DataError(f"its {name} is {_shown(value)}, which is not a number", "Fix the line.")
    return float(value)


def parse_count(value: object, name: str) -> int | None:
    """Return a whole number that is not negative, or None for a field that is missing or empty."""
    number = parse_number(value, name)
    if number is None:
        return None
    may_be_thousands = isinstance(value, str) and value[-4:-3] == "."  # 8.000 may be 8000.
    if number < 0 or may_be_thousands or not number.is_integer():
        raise DataError(f"its {name} is {_shown(value)}, which is not a count from 0")
    return int(number)


def _shown(value: object) -> str:
    text = ascii(value)
    return text if len(text) < _MAX_VALUE_SHOWN else text[:_MAX_VALUE_SHOWN] + "..."
