"""Walk the boxes of an MP4 or M4A file, to learn what FFmpeg would leave out in silence.

A box is a size, a name of four letters, and contents that may be more boxes. A file opens with
`ftyp`, describes its tracks in `moov`, and has its samples in `mdat`. A fragmented file has many
`mdat` boxes, each after a `moof` that tells its time. Of files that `cat` has joined, FFmpeg reads
only the first `moov`, and it drops a fragment that is no later than those before it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from featkit._audio.base import BadAudio
from featkit._audio.containers import JOIN_AS_WAV_HINT, find_signature, truncated_file_error
from featkit._audio.decoding import splice
from featkit._io.stores import ByteStore, read_bytes

MAGIC = re.compile(rb"....(?:ftyp|styp|moov|mdat|wide|free|skip)", re.S)

_FILE_SIGNATURE = re.compile(rb"\0\0\0.ftyp", re.S)
_ESSENTIAL_BOXES = (b"mdat", b"moov", b"moof")  # Audio is lost if one of these is cut short.
_MAX_BOXES = 10**6
_MAX_COMPARED_BYTES = 2**16  # The `moov` of a fragmented file is far smaller.


class _Mp4Box(NamedTuple):
    name: bytes
    start: int
    contents_start: int
    stop: int

    def lies_before(self, end: int) -> bool:
        """Whether the box has a size that makes sense, and stops no later than `end`."""
        return self.contents_start <= self.stop <= end


@dataclass
class _Mp4File:
    """One of the files that may have been joined."""

    start: int
    stop: int
    moov_boxes: list[_Mp4Box] = field(default_factory=list)
    mdat_count: int = 0
    # The times of each track's first and last fragment, by the track's id.
    first_times: dict[bytes, int] = field(default_factory=dict)
    last_times: dict[bytes, int] = field(default_factory=dict)


def find_links(data: ByteStore) -> list[ByteStore]:
    """Split the data into links, each of which FFmpeg will read in full.

    Raises `BadAudio` if the data are cut short, or joined in a way that cannot be undone.
    """
    links: list[_Mp4File] = []
    for file in _split_at_ftyp(data):
        is_fragmented = bool(file.last_times)
        if len(file.moov_boxes) > 1 and file.mdat_count > 1 and not is_fragmented:
            raise BadAudio("another MP4 file follows its samples", JOIN_AS_WAV_HINT)
        if links and _is_continuation(data, links[-1], file):
            links[-1].stop = file.stop
            links[-1].last_times = file.last_times
        elif file.mdat_count:
            links.append(file)
    return [splice(data, [range(link.start, link.stop)]) for link in links] or [data]


def _split_at_ftyp(data: ByteStore) -> list[_Mp4File]:
    files = [_Mp4File(0, data.size)]
    for box in _top_level_boxes(data):
        file = files[-1]
        if box.name == b"ftyp" and (file.moov_boxes or file.mdat_count):
            file.stop = box.start
            files.append(_Mp4File(box.start, data.size))
        elif box.name == b"moov":
            file.moov_boxes.append(box)
        elif box.name == b"mdat":
            file.mdat_count += 1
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


def _is_continuation(data: ByteStore, earlier: _Mp4File, later: _Mp4File) -> bool:
    """Whether two files are pieces of one fragmented stream, each of which repeats the header.

    One decoder must then read on through both, since a frame of AAC overlaps the one before it.
    """
    if not later.first_times:
        return False
    for track, time in later.first_times.items():
        if track not in earlier.last_times or time <= earlier.last_times[track]:
            return False
    return _moov_contents(data, later) == _moov_contents(data, earlier)


def _moov_contents(data: ByteStore, file: _Mp4File) -> set[bytes]:
    return {
        read_bytes(data, box.start, min(box.stop - box.start, _MAX_COMPARED_BYTES))
        for box in file.moov_boxes
    }


def _fragment_times(data: ByteStore, moof: _Mp4Box) -> Iterator[tuple[bytes, int]]:
    """Yield the id and the time of each track in a fragment.

    Each `traf` box names its track in `tfhd`, and may give its time in `tfdt`. Both of those start
    with a byte of version and three of flags. Version 1 has a time of 64 bits.
    """
    for traf in _boxes_within(data, moof):
        if traf.name != b"traf":
            continue
        track = b""
        for box in _boxes_within(data, traf):
            if box.name == b"tfhd":
                track = read_bytes(data, box.contents_start + 4, 4)
            elif box.name == b"tfdt":
                contents = read_bytes(data, box.contents_start, 12)
                if contents.startswith(b"\1"):
                    yield track, int.from_bytes(contents[4:12], signed=True)
                else:
                    yield track, int.from_bytes(contents[4:8])


def _top_level_boxes(data: ByteStore) -> Iterator[_Mp4Box]:
    offset = 0
    for _ in range(_MAX_BOXES):
        if offset >= data.size:
            return
        box = _read_box(data, offset)
        if box.name in _ESSENTIAL_BOXES and box.stop > data.size:
            raise truncated_file_error(box.stop, data.size)
        if not box.lies_before(data.size):
            # Either the size is 0, which means "to the end of the file", or these are other bytes,
            # such as a tag. Both run up to the next file.
            box = box._replace(stop=find_signature(data, _FILE_SIGNATURE, offset + 1))
        yield box
        offset = box.stop


def _boxes_within(data: ByteStore, outer: _Mp4Box) -> Iterator[_Mp4Box]:
    offset = outer.contents_start
    while offset < outer.stop:
        box = _read_box(data, offset)
        if not box.lies_before(outer.stop):
            return
        yield box
        offset = box.stop


def _read_box(data: ByteStore, offset: int) -> _Mp4Box:
    head = read_bytes(data, offset, 16)
    name = head[4:8]
    if head.startswith(b"\0\0\0\1"):  # A size of 64 bits follows the name.
        return _Mp4Box(name, offset, offset + 16, offset + int.from_bytes(head[8:]))
    return _Mp4Box(name, offset, offset + 8, offset + int.from_bytes(head[:4]))
