"""Walk the pages of an Ogg file, to learn what a library would leave out in silence.

libsndfile stops at the first end flag, and closes up a jump in time. Both libraries pass over a
page that is damaged or lost.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from featkit._audio.base import FETCH_AGAIN, BadAudio
from featkit._audio.decoding import spliced
from featkit._io.stores import ByteStore, StoreAsFile, read_chunks

MAGIC = b"OggS"

_HEAD = struct.Struct("<4sxBqIIIB")
_FIRST, _LAST = 2, 4  # flags
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
# The samples of an Opus frame, at 48 kHz, by the top five bits of its packet.
OPUS_SAMPLES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
_JUMP = 480  # samples. Times that came from another container are rounded by less.


class OggCodec(NamedTuple):
    name: str
    rate: int
    channels: int
    has_vorbis_order: bool
    is_one_opus_stream: bool = False  # Otherwise each packet holds those of several.


class _Page(NamedTuple):
    offset: int
    flags: int
    time: int  # in samples, at the end of the last packet that ends here; -1 if none does
    serial: int
    number: int
    lacing: bytes  # A packet is a run of 255s and one smaller size.
    contents: bytes

    @property
    def body(self) -> bytes:
        return self.contents[_HEAD.size + len(self.lacing) :]

    def head_with(self, flags: int) -> bytes:
        page = self.contents[:5] + bytes([flags]) + self.contents[6:]
        return page[:22] + _checksum(page).to_bytes(4, "little")


class _Stream:
    def __init__(self, first: _Page) -> None:
        self.header, self.last = first.body, first
        self.jumps, self.time, self.excess, self._unfinished = False, 0, 0, 0
        self.samples, self.is_even = 0, False  # Only the last page's time falls short, if any.

    def add(self, page: _Page) -> None:
        samples = self._most_samples(page)
        if page.time > 0:
            self.samples += samples
            if self.time:
                self.is_even = not self.excess
                self.excess += (excess := page.time - self.time - samples)
                self.jumps |= excess >= _JUMP
            self.time = page.time
        self.last = page

    def _most_samples(self, page: _Page) -> int:
        """In the packets that end on this page."""
        if not self.header.startswith(b"OpusHead"):  # Vorbis states its longest block.
            ends = len(page.lacing) - page.lacing.count(255)
            return (ends << (int.from_bytes(self.header[28:29]) >> 4)) // 2
        body, offset, total, samples = page.body + b"\0", 0, 0, self._unfinished
        for size in page.lacing:
            if size and not samples:
                code = body[offset] & 3
                frames = body[offset + 1] & 63 if code == 3 else 2 if code else 1
                samples = frames * OPUS_SAMPLES[body[offset] >> 3]
            if size < 255:
                total, samples = total + samples, 0
            offset += size
        self._unfinished = samples
        return total


@dataclass
class OggLink:
    """One of the files that may have been chained."""

    start: int
    stop: int = 0
    streams: dict[int, _Stream] = field(default_factory=dict)
    heads: dict[int, bytes] = field(default_factory=dict)  # mended, by their offset

    @property
    def coding(self) -> OggCodec | None:
        """If it has just one stream, of Opus or Vorbis, with samples and no jump in time."""
        stream, *others = self.streams.values()
        if others or stream.jumps or stream.excess > 0 or not stream.time:
            return None
        header = stream.header.ljust(19)
        rate = int.from_bytes(header[12:16], "little")
        if header.startswith(b"OpusHead"):
            channels, family = header[9], header[18]
            is_one = channels <= 2 and (family == 0 or header[19:20] == b"\1")
            return OggCodec("opus", rate, channels, family == 1, is_one)
        return (
            OggCodec("vorbis", rate, header[11], True) if header.startswith(b"\1vorbis") else None
        )

    @property
    def even_length(self) -> int:
        """Of Opus, in samples with its start's padding, if its times leave no doubt. Else 0."""
        [stream] = self.streams.values()
        return (stream.samples + stream.excess) * stream.is_even

    def store(self, data: ByteStore) -> ByteStore:
        pieces, start = list[range | bytes](), self.start
        for offset, head in sorted(self.heads.items()):
            pieces += range(start, offset), head
            start = offset + len(head)
        return spliced(data, [*pieces, range(start, self.stop)])


def links(data: ByteStore) -> tuple[list[OggLink], str]:
    """With their end flags where they belong; and a remark."""
    found, remark, was_first = list[OggLink](), "", False
    for page in _pages(data):
        if page.flags & _FIRST:
            found += [] if was_first else [OggLink(page.offset)]
            found[-1].streams[page.serial] = _Stream(page)
        else:
            stream = found[-1].streams.get(page.serial) if found else None
            if not stream or (stream.time and page.number != stream.last.number + 1):
                cause = f"damaged: Ogg pages are lost or out of order at byte {page.offset}"
                raise BadAudio(cause, FETCH_AGAIN)
            if page.number != stream.last.number + 1:  # as in a recording of a broadcast
                remark = remark or "its Ogg stream lacks its first pages"
            if stream.last.flags & _LAST:
                found[-1].heads[stream.last.offset] = stream.last.head_with(
                    stream.last.flags ^ _LAST
                )
                remark = remark or "its Ogg stream goes on after its end flag"
            stream.add(page)
        found[-1].stop, was_first = page.offset + len(page.contents), bool(page.flags & _FIRST)
    for link in found:
        for last in (stream.last for stream in link.streams.values()):
            if not last.flags & _LAST:
                if last.lacing.endswith(b"\xff") or (link is found[-1] and link.stop < data.size):
                    raise BadAudio("truncated or damaged: its Ogg stream has no end", FETCH_AGAIN)
                link.heads[last.offset] = last.head_with(last.flags | _LAST)
                remark = remark or "its Ogg stream has no end flag, so it may have been cut short"
    return found, remark


def packets(data: ByteStore) -> Iterator[bytes]:
    """Of one stream."""
    start = b""
    for page in _pages(data):
        body, first, stop = page.body, 0, 0
        for size in page.lacing:
            stop += size
            if size < 255:
                yield start + body[first:stop]
                start, first = b"", stop
        start += body[first:]


def _pages(data: ByteStore) -> Iterator[_Page]:
    """Other bytes, such as tags, are passed over. The pages' numbers tell if any is missing."""
    file, offset = io.BufferedReader(StoreAsFile(data), 2**16), 0
    while head := file.read(_HEAD.size):
        if not head.startswith(MAGIC):
            offset = file.seek(_next_page(data, offset))
            continue
        _, flags, time, serial, number, checksum, count = _HEAD.unpack(head.ljust(_HEAD.size))
        lacing = file.read(count)
        contents, size = head + lacing + file.read(sum(lacing)), _HEAD.size + count + sum(lacing)
        if len(contents) < size:
            raise BadAudio("truncated or damaged: its last Ogg page is cut short", FETCH_AGAIN)
        if _checksum(contents) != checksum:
            cause = f"damaged: its Ogg page at byte {offset} fails its checksum"
            raise BadAudio(cause, FETCH_AGAIN)
        yield _Page(offset, flags, time, serial, number, lacing, contents)
        offset += size


def _next_page(data: ByteStore, offset: int) -> int:
    before = b""
    for chunk in read_chunks(data, offset, data.size - offset):
        if (place := (before + chunk).find(MAGIC)) >= 0:
            return offset - len(before) + place
        before, offset = chunk[-3:], offset + len(chunk)
    return data.size


def _checksum(page: bytes) -> int:
    """zlib's CRC with the bits in the other order and none inverted, with its own field as zero."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    return int(f"{zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF:032b}"[::-1], 2)
