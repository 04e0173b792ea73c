"""Files that hold the audio of many utterances: one, a range, a list or a folder of them."""

import glob
import importlib
import os
from collections.abc import Iterable, Iterator
from typing import Protocol

from featkit._audio.sources import URL, AudioSource
from featkit._corpus.reading import SHARD_RANGE, ReadingContext
from featkit._corpus.utterances import Utterances
from featkit._errors import DataError
from featkit._io.file_types import (
    SHARD_TYPES,
    PeekedInput,
    content_type_of,
    open_and_peek,
    wrong_type_error,
)
from featkit._io.inputs import display_name
from featkit._io.specifiers import from_bytes, input_command, to_bytes
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore
from featkit._io.text import KeyedList
from featkit._options.job import ManifestOptions


def of_one(file: PeekedInput, reading: ReadingContext) -> Utterances:
    """AUDIO itself. If it is a pipe, it cannot be read again."""
    if file.name != "-" and os.path.isfile(file.name):
        return _of_shard(file, _as_source(file.name, reading), reading)
    return _of_shard(file, AudioSource(display_name(file.name), 0, "device"), reading)


def of_list(file: PeekedInput, reading: ReadingContext) -> Utterances:
    lines = KeyedList(
        f"scp:{reading.audio_name}", "SHARD", reading.inputs, reading.problems, file.stream
    )
    paths = reading.paths(file.name)

    def names() -> Iterator[tuple[str, str]]:
        for line, text in lines.lines():
            place = f"{reading.audio_name}:{line}"
            text = f"{text.removeprefix('pipe:').strip()} |" if text.startswith("pipe:") else text
            if input_command(text) is not None:
                if not reading.may_run(place, AudioSource(text)):
                    continue
            elif URL.match(text):
                hint = f"Fetch it with a command in its place: pipe:curl -sSfL {text}"
                lines.refuse(line, f"{text} is a URL", hint)
                continue
            yield from (
                (place, os.fsdecode(to_bytes(paths.source(x).name)))
                for x in _expanded(text, reading)
            )

    return of_many(names(), reading)


def of_range(pattern: str, reading: ReadingContext) -> Utterances:
    return of_many(((pattern, name) for name in _expanded(pattern, reading)), reading)


def of_many(names: Iterable[tuple[str, str]], reading: ReadingContext) -> Utterances:
    """Each comes with the place that names it. All must be there before any is read."""
    found, reading.is_copy = [], False
    for place, name in names:
        if input_command(name) is not None or os.path.isfile(name):
            found.append(name)
        else:
            cause = "is not a plain file" if os.path.exists(name) else "is missing"
            reading.problems.add(f"{place}: the shard {name} {cause}")
            if reading.problems.count > 1000:  # A range may be absurd.
                break
    reading.problems.raise_if_any()
    reading.is_list = False  # From here on, what is read is the shards' own contents.
    for name in found:
        with open_and_peek(name, reading.inputs) as file:
            yield from _of_shard(file, _as_source(name, reading), reading)


def _expanded(name: str, reading: ReadingContext) -> Iterator[str]:
    if not (match := SHARD_RANGE.search(name)):
        is_pattern = "*" in name and input_command(name) is None and not os.path.lexists(name)
        reading.searches.patterns.extend([name] * is_pattern)
        found = sorted(glob.glob(name)) if is_pattern else []
        # A file's name is never a command, even if it ends as one does.
        yield from [x for x in found if input_command(x) is None] or [name]
        return
    first, last = int(match[1]), int(match[2])
    step, width = 1 if first <= last else -1, len(min(match.groups(), key=len))
    for number in range(first, last + step, step):
        for rest in _expanded(name[match.end() :], reading):
            yield f"{name[: match.start()]}{number:0{width}d}{rest}"


def _as_source(name: str, reading: ReadingContext) -> AudioSource:
    text = from_bytes(os.fsencode(name))
    if input_command(name) is not None:
        return AudioSource(text, 0, "command")
    return AudioSource(text, 0, "file", 0, reading.inputs.status_when_opened(name).st_mtime_ns)


def _of_shard(file: PeekedInput, whole: AudioSource, reading: ReadingContext) -> Utterances:
    if reading.is_streaming_audio is None:  # The first shard decides.
        reading.is_streaming_audio = whole.kind == "device" or (
            reading.may_stream and not file.is_plain_file
        )
    if not file.head:
        raise DataError(f"{whole} is empty", "Copy or download it again.")
    if content_type_of(file.head) not in SHARD_TYPES and (
        error := wrong_type_error(file.head, str(whole), "a shard")
    ):
        raise error
    return shard_format_of(file).utterances(file, whole, reading)


class ShardFormat(Protocol):
    def utterances(
        self, file: PeekedInput, whole: AudioSource, reading: ReadingContext
    ) -> Utterances: ...

    def contents(
        self, file: PeekedInput, first: int, options: ManifestOptions, spool: Spool
    ) -> Iterator[tuple[int, ByteStore]]:
        """The position and the bytes of each recording, from this position on."""


def shard_format_of(file: PeekedInput) -> ShardFormat:
    """By its start, or if that is damaged by its name. The oldest form of tar has no magic."""
    by_name = (x for x, kind in SHARD_TYPES.items() if file.name.lower().endswith(kind.extensions))
    name = kind if (kind := content_type_of(file.head)) in SHARD_TYPES else next(by_name, "tar")
    return importlib.import_module(f"{__name__}.{name}")
