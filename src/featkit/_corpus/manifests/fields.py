"""Which fields of a record hold what, whichever toolkit named them, and their checked values."""

import re
from collections.abc import Iterable
from typing import Any

from featkit._corpus.reading import made_key
from featkit._corpus.utterances import Annotations
from featkit._errors import DataError
from featkit._io.records import RecordFields
from featkit._options.declare import as_flag
from featkit._options.job import NO_COLUMN, ManifestOptions

NEMO = ("audio_filepath", "audio_filename")
# The first of each that a record has counts. docs/corpora.md lists them; a test keeps it current.
COLUMN_NAMES = {
    "key": ("id", "key", "utt_id", "utterance_id"),
    "audio": (*NEMO, "wav", "audio", "audio_path", "wav_path", "path", "file", "file_name"),
    "text": ("text", "txt", "sentence", "wrd", "words", "transcription", "transcript"),
    "speaker": ("speaker", "speaker_id", "spk_id", "spk", "client_id"),
    "start": ("offset", "start", "start_time", "begin", "begin_time"),
    "end": ("end", "end_time"),
    "stop": ("stop",),
    "duration": ("duration",),
    "channel": ("channel", "channel_selector"),
    "opts": ("wav_opts",),
}
NUMBER = re.compile(r"[-+]?([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
LARGEST = 1e15
_UNFIT = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # JSON can spell what no file can hold.


def normal(name: str) -> str:
    return re.sub("[ -]+", "_", name.strip().lower())


def audio_names(chosen: str) -> Iterable[str]:
    return (normal(chosen), normal(chosen.partition(".")[0])) if chosen else COLUMN_NAMES["audio"]


class ManifestColumns:
    """For records that have these names."""

    def __init__(self, names: Iterable[str], options: ManifestOptions, *, strict: bool = True):
        self.names, self.options = list(names), options
        found = {normal(name): name for name in reversed(self.names)}
        self.paths: dict[str, tuple[str, ...]] = {}
        # NeMo's clips may carry the times at which they were cut from something else.
        own = {} if found.keys().isdisjoint(NEMO) else {"start": ("offset",), "end": (), "stop": ()}
        for role, usual in (COLUMN_NAMES | own).items():
            chosen = getattr(options, f"{role}_column", "")
            if chosen == NO_COLUMN and chosen not in found:
                self.paths[role] = ()
                continue
            if not chosen:
                self.paths[role] = next(((found[x],) for x in usual if x in found), ())
                continue
            outer, *inner = [chosen] if normal(chosen) in found else chosen.split(".")
            if strict and normal(outer) not in found:
                raise self.lacks(f"{chosen}, the {as_flag(role + '_column')}")
            self.paths[role] = (found[normal(outer)], *inner) if normal(outer) in found else ()

    def lacks(self, what: str, hint: str = "") -> DataError:
        return DataError(f"it has no {what}, but only {', '.join(self.names[:30])}", hint)

    def name(self, role: str) -> str:
        return ".".join(self.paths[role])

    def get(self, record: RecordFields, role: str) -> Any:
        value: Any = record if self.paths[role] else None
        for name in self.paths[role]:
            if isinstance(value, list):
                value = {str(number): item for number, item in enumerate(value)}
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def text(self, record: RecordFields, role: str) -> str | None:
        """Of a list, the first, as in LibriHeavy."""
        value = self.get(record, role)
        value = value[0] if isinstance(value, list) and value else value
        return None if value is None else string(value, self.name(role))

    def notes(self, record: RecordFields) -> Annotations:
        return notes(self.text(record, "text"), self.text(record, "speaker"))


def notes(text: str | None, speaker: str | None) -> Annotations:
    return Annotations(text, made_key(speaker.strip()) or None if speaker else None)


def string(value: Any, name: str) -> str:
    if type(value) is str and (value.isprintable() or not _UNFIT.search(value)):
        return value
    if type(value) is not int:
        raise DataError(f"its {name} is {_shown(value)}, which is not text")
    return str(value)


def number(value: Any, name: str, *, comma: bool = False) -> float | None:
    """None for an empty cell. With `comma`, that may be the decimal mark."""
    if value is None or value == "":
        return None
    if type(value) is str and NUMBER.fullmatch(text := value.replace(",", ".")):
        if text != value and not comma:
            hint = "Write decimals with a point, and no commas."
            raise DataError(f"its {name} is '{value}', which is not a number", hint)
        value = float(text)
    if type(value) not in (int, float) or not -LARGEST < value < LARGEST:
        raise DataError(f"its {name} is {_shown(value)}, which is not a number", "Fix the line.")
    return float(value)


def whole_number(value: Any, name: str) -> int | None:
    is_grouped = isinstance(value, str) and value[-4:-3] == "."  # 8.000 may be eight thousand.
    if (found := number(value, name)) is not None and (
        found < 0 or is_grouped or not found.is_integer()
    ):
        raise DataError(f"its {name} is {_shown(value)}, which is not a count from 0")
    return None if found is None else int(found)


def _shown(value: Any) -> str:
    return text if len(text := ascii(value)) < 60 else text[:60] + "..."
