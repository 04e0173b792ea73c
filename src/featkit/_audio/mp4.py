"""Walk the boxes of an MP4 or M4A file, to learn what FFmpeg would leave out in silence.

A box is a size, a name of four letters, and contents that may be more boxes. A file opens with
`ftyp`, describes its tracks in `moov`, and has its samples in `mdat`. A fragmented one has many of
those, each after a `moof` that tells its time. Of files that `cat` has joined, FFmpeg reads only
the first `moov`, and it drops a fragment that is no later than those before it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from featkit._audio.base import BadAudio
from featkit._audio.containers import JOIN_AS_WAV, cut_short, find
from featkit._audio.decoding import spliced
from featkit._io.stores import ByteStore, read_bytes

MAGIC = re.compile(rb"....(?:ftyp|styp|moov|mdat|wide|free|skip)", re.S)

_OPENING = re.compile(rb"\0\0\0.ftyp", re.S)
_ESSENTIAL = b"mdat", b"moov", b"moof"
_MOST_BOXES = 10**6
_COMPARED_BYTES = 2**16  # The `moov` of a fragmented file is far smaller.


class _Box(NamedTuple):
    name: bytes
    start: int
    contents: int  # where they start
    stop: int


@dataclass
class _File:
    start: int
    stop: int
    headers: list[_Box] = field(default_factory=list)  # its `moov` boxes
    data_boxes: int = 0
    # For each track, the times of its first and its last fragment.
    first_times: dict[bytes, int] = field(default_factory=dict)
    last_times: dict[bytes, int] = field(default_factory=dict)


def links(data: ByteStore) -> list[ByteStore]:
    """The files that may have been joined, each of which FFmpeg reads in full."""
    found: list[_File] = []
    for file in _files(data):
        if len(file.headers) > 1 and file.data_boxes > 1 and not file.last_times:
            raise BadAudio("another MP4 file follows its samples", JOIN_AS_WAV)
        if found and _continues(data, found[-1], file):
            found[-1].stop, found[-1].last_times = file.stop, file.last_times
        elif file.data_boxes:
            found.append(file)
    return [spliced(data, [range(file.start, file.stop)]) for file in found] or [data]


def _files(data: ByteStore) -> list[_File]:
    files = [_File(0, data.size)]
    for box in _outer_boxes(data):
        file = files[-1]
        if box.name == b"ftyp" and (file.headers or file.data_boxes):
            file.stop = box.start
            files.append(_File(box.start, data.size))
        elif box.name == b"moov":
            file.headers.append(box)
        elif box.name == b"mdat":
            file.data_boxes += 1
        elif box.name == b"moof":
            for track, time in _fragment_times(data, box):
                if time < file.last_times.get(track, 0):
                    raise BadAudio(
                        f"its MP4 fragments go back in time at byte {box.start}",
                        "Join the fragments in order, and each stream's after its own header.",
                    )
                file.first_times.setdefault(track, time)
                file.last_times[track] = time
    return files


def _continues(data: ByteStore, before: _File, file: _File) -> bool:
    """Whether it is the same stream, whose pieces each repeat the header. One decoder must then
    read on, since a frame of AAC overlaps the one before it."""

    def headers(of: _File) -> set[bytes]:
        return {
            read_bytes(data, x.start, min(x.stop - x.start, _COMPARED_BYTES)) for x in of.headers
        }

    is_later = all(x > before.last_times.get(track, x) for track, x in file.first_times.items())
    return bool(file.first_times) and is_later and headers(file) == headers(before)


def _outer_boxes(data: ByteStore) -> Iterator[_Box]:
    """Other bytes, such as a tag, are passed over up to the next file."""
    offset = 0
    for _ in range(_MOST_BOXES):
        if offset >= data.size:
            return
        box = _box_at(data, offset)
        if box.name in _ESSENTIAL and box.stop > data.size:
            raise cut_short(box.stop, data.size)
        # A size of 0 means "to the end of the file".
        is_sized = box.contents <= box.stop <= data.size
        offset = box.stop if is_sized else find(data, _OPENING, offset + 1)
        yield box._replace(stop=offset)


def _box_at(data: ByteStore, offset: int) -> _Box:
    head = read_bytes(data, offset, 16)
    is_large = head.startswith(b"\0\0\0\1")
    size = int.from_bytes(head[8:] if is_large else head[:4])
    return _Box(head[4:8], offset, offset + (16 if is_large else 8), offset + size)


def _inner_boxes(data: ByteStore, outer: _Box) -> Iterator[_Box]:
    offset = outer.contents
    while offset < outer.stop and (box := _box_at(data, offset)).contents <= box.stop <= outer.stop:
        yield box
        offset = box.stop


def _fragment_times(data: ByteStore, fragment: _Box) -> Iterator[tuple[bytes, int]]:
    """Each `traf` names its track in `tfhd`, and may give its time in `tfdt`. Both of those start
    with a byte of version and three of flags."""
    for part in (box for box in _inner_boxes(data, fragment) if box.name == b"traf"):
        track = b""
        for box in _inner_boxes(data, part):
            if box.name == b"tfhd":
                track = read_bytes(data, box.contents + 4, 4)
            elif box.name == b"tfdt":
                contents = read_bytes(data, box.contents, 12)
                is_wide = contents.startswith(b"\1")
                yield track, int.from_bytes(contents[4 : 12 if is_wide else 8], signed=is_wide)
