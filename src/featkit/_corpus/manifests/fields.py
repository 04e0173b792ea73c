"""Which field of a record holds what, by its dialect and by the options.

An option such as --text-column names the field for a role. Otherwise the dialect does.
"""

import functools
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from featkit._corpus.manifests.dialects import (
    COMMON_NAMES,
    START_END_PAIRS,
    Dialect,
    dialect_of,
    normal_name,
)
from featkit._corpus.reading import key_from_text
from featkit._corpus.utterances import Annotations
from featkit._errors import DataError
from featkit._io.record_values import parse_text
from featkit._io.records import RecordFields
from featkit._options.declare import as_flag
from featkit._options.job import NO_COLUMN, ManifestOptions

# A field, and then any fields within it. It is empty for a role that the records lack.
FieldPath = tuple[str, ...]

_TIME_ROLES = ("start", "end", "stop", "duration")
_NAME_OF_A_START = re.compile("(start|begin|offset)(_(?!date|day|year)|$)")
_MAX_NAMES_SHOWN = 30


class ManifestColumns:
    """The field of each role, for records that have these `names`.

    An option may name a field within another, as in `--text-column custom.texts.0`. If it names
    one that the records lack, that is an error, unless `strict` is false.

    `audio` names the column of audio, if the caller knows it. If that holds an object, such as
    `{"path": "a.wav", "start": 1, "end": 3}`, `within_audio` has the object's names.
    """

    def __init__(
        self,
        names: Iterable[str],
        options: ManifestOptions,
        *,
        strict: bool = True,
        audio: str = "",
        dialect: Dialect | None = None,
        within_audio: Iterable[str] = (),
    ) -> None:
        self.names = list(names)
        self.options = options
        self.dialect = dialect or dialect_of(self.names)
        self._outer = _paths_by_normal_name(self.names, ())
        # `--key-column path` asks for keys from whole paths, even if no column has that name.
        self.has_keys_from_paths = (
            normal_name(options.key_column) == "path" and "path" not in self._outer
        )

        self._chosen: dict[str, FieldPath] = {}
        for role in COMMON_NAMES:
            if chosen := getattr(options, f"{role}_column", ""):
                self._chosen[role] = self._path_of_chosen(role, chosen, strict)
        if audio:
            self._chosen["audio"] = (audio,)
        self._paths = {role: self._path_in(self._outer, role) for role in COMMON_NAMES}

        self._inner = _paths_by_normal_name(within_audio, self._paths["audio"])
        if "channel" in self._inner:
            self._paths["channel"] = self._inner["channel"]
        inner_times = self._times_in(self._inner)
        self.has_times_within_audio = any(
            inner_times[role] and role not in self._chosen for role in ("start", "end", "stop")
        )
        self._paths |= inner_times if self.has_times_within_audio else self._times_in(self._outer)

        # SpeechBrain's {"file": ..., "start": 8000} counts samples even with no stop.
        is_open_range = (
            self.has_times_within_audio
            and not self._inner.keys().isdisjoint(("file", "files"))
            and self._paths["start"] == self._inner.get("start")
            and not (self.has("end") or self.has("duration"))
        )
        self.has_times_in_samples = is_open_range or self.has("stop")
        self._name_of_role = {role: ".".join(path) for role, path in self._paths.items()}

    def _path_in(self, fields: Mapping[str, FieldPath], role: str) -> FieldPath:
        if role in self._chosen:
            return self._chosen[role]
        return next((fields[name] for name in self.dialect.names_of(role) if name in fields), ())

    def _path_of_chosen(self, role: str, chosen: str, strict: bool) -> FieldPath:
        known = self._outer
        if (chosen == NO_COLUMN and chosen not in known) or (
            role == "key" and self.has_keys_from_paths
        ):
            return ()
        # A dot leads into a field, unless it is part of a field's own name.
        outer, *inner = [chosen] if normal_name(chosen) in known else chosen.split(".")
        if normal_name(outer) in known:
            return (*known[normal_name(outer)], *inner)
        if strict:
            raise self.missing_column_error(f"{chosen}, the {as_flag(role + '_column')}")
        return ()

    def _times_in(self, fields: Mapping[str, FieldPath]) -> dict[str, FieldPath]:
        """Choose the columns of times from these. The result never has both an end and a stop."""
        times = {role: self._path_in(fields, role) for role in _TIME_ROLES}
        if times["start"] == times["end"] and "start" not in self._chosen:  # --end-column offset
            times["start"] = ()
        if not (times["start"] and (times["end"] or times["stop"])):
            times |= self._pair_in(fields, times)
        if times["end"] and times["stop"]:
            times["stop" if "end" in self._chosen else "end"] = ()
        return times

    def _pair_in(
        self, fields: Mapping[str, FieldPath], found: Mapping[str, FieldPath]
    ) -> dict[str, FieldPath]:
        """Return a start and an end that are known only as a pair, if `found` allows them."""
        for names in START_END_PAIRS if "end" not in self.dialect.only_own else ():
            if not all(name in fields for name in names):
                continue
            pair = {"start": fields[names[0]], "end": fields[names[1]]}
            is_as_chosen = all(self._chosen.get(role, pair[role]) == pair[role] for role in pair)
            if is_as_chosen and all(found[role] in ((), *pair.values()) for role in pair):
                return pair
        return {}

    def check_times(self) -> None:
        """Raise `DataError` if the names leave it open which columns cut the audio, or how."""
        fields = self._inner if self.has_times_within_audio else self._outer
        if "start" not in self._chosen:
            self._check_start(fields)
        end = self._path_in(fields, "end")
        if self.dialect.is_strict and self.has("stop") and end:
            name = ".".join(end)
            raise DataError(
                f"it has both {self.name('stop')}, which counts samples, and {name}, in seconds",
                f"Give --end-column {name} for seconds, or --end-column none for samples.",
            )

    def _check_start(self, fields: Mapping[str, FieldPath]) -> None:
        has_end = self.has("end") or self.has("stop")
        start = self.name("start")
        if not start and "start" not in self.dialect.only_own:
            for name in filter(_NAME_OF_A_START.match, fields):
                if fields[name] != self._paths["end"]:
                    column = ".".join(fields[name])
                    raise DataError(
                        f"its {column} may be a time, in a unit that featkit does not know",
                        "If it counts seconds, give --start-column and --end-column. For another "
                        "unit, write seconds in the columns start and end. To ignore it, give "
                        "--start-column none.",
                    )
        if has_end and self._paths["start"] == fields.get("offset"):
            for name in COMMON_NAMES["start"]:
                if name in fields and name != "offset":
                    cause = f"both its {start} and its {fields[name][-1]} may be its start"
                    raise DataError(cause, "Name one with --start-column.")
        is_bare = not (has_end or self.has("duration") or self.has_times_in_samples)
        if self.has_times_within_audio and is_bare and "end" not in self._chosen:
            cause = f"its {start} has no end, so it may count seconds or samples"
            raise DataError(cause, f"For seconds, give --start-column {start}.")

    def has(self, role: str) -> bool:
        return bool(self._paths[role])

    def spelled(self, name: str) -> str:
        """Return this name as the records spell it, or "" if they have no such field."""
        return self._outer[name][0] if name and name in self._outer else ""

    def path(self, role: str) -> FieldPath:
        return self._paths[role]

    def name(self, role: str) -> str:
        """Return the name of the role's field, such as `audio.path`, or "" if it has none."""
        return self._name_of_role[role]

    def used(self, *roles: str) -> dict[str, str]:
        """Return the name of the field of each of these roles, if it has one."""
        return {role: self.name(role) for role in roles if self.has(role)}

    def names_in_use(self, except_for: Container[str] = ()) -> list[str]:
        """Return the outermost fields of all the roles, except for some roles."""
        return [path[0] for role, path in self._paths.items() if path and role not in except_for]

    def get(self, record: RecordFields, role: str) -> Any:
        """Return the role's value as the record has it, or None."""
        path = self._paths[role]
        if len(path) == 1:
            return record.get(path[0])
        if not path:
            return None
        value: Any = record
        for name in path:
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def text(self, record: RecordFields, role: str) -> str | None:
        """Return the role's value as text. A list is a transcript's words, or else alternatives."""
        value = self.get(record, role)
        if value is None or (type(value) is str and value.isprintable()):
            return value
        if isinstance(value, list):
            # LibriHeavy's `texts` are one transcript in two spellings.
            if role == "text" and self._paths[role][-1] != "texts":
                return _join_words(value, self.name(role))
            value = value[0] if value else value
        return parse_text(value, self.name(role))

    def notes(self, record: RecordFields) -> Annotations:
        return make_notes(self.text(record, "text"), self.text(record, "speaker"))

    def missing_column_error(self, what: str, hint: str = "") -> DataError:
        present = ", ".join(self.names[:_MAX_NAMES_SHOWN])
        return DataError(f"it has no {what}, but only {present}", hint)


def _paths_by_normal_name(names: Iterable[str], outer: FieldPath) -> dict[str, FieldPath]:
    """Where two names differ only in their spelling, the first counts."""
    return {normal_name(name): (*outer, name) for name in reversed(list(names))}


def _join_words(items: list[Any], name: str) -> str:
    """Join a list of words. An aligner gives each as an object, with its times beside it."""
    values = (x.get("word", x.get("text", x)) if isinstance(x, dict) else x for x in items)
    words = [parse_text(value, name).strip() for value in values]
    if len(words) > 1 and all(" " in word for word in words):
        cause = f"its {name} is a list of texts, which may be sentences or alternatives"
        raise DataError(cause, f"Join them in the manifest, or take one: --text-column {name}.0")
    return " ".join(filter(None, words))


@functools.lru_cache(maxsize=64)
def has_audio_column(names: tuple[str, ...], chosen: str) -> bool:
    """Whether one of these names is the `chosen` --audio-column, or if that is "" the dialect's."""
    if chosen:
        wanted: Iterable[str] = normal_name(chosen), normal_name(chosen.partition(".")[0])
    else:
        wanted = dialect_of(names).names_of("audio")
    return not set(map(normal_name, names)).isdisjoint(wanted)


def make_notes(text: str | None, speaker: str | None) -> Annotations:
    """A speaker must do as a key in utt2spk, so its spaces are replaced. A blank one is none."""
    speaker_key = key_from_text(speaker.strip()) if speaker else ""
    return Annotations(text, speaker_key or None)
