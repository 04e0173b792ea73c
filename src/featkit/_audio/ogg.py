"""Walk the pages of an Ogg file, to learn what a library would leave out in silence.

A file is a run of pages. Each page belongs to a stream, and has a number, a time and a checksum.
Flags mark a stream's first and last page. The pages carry packets, of which the first is the
codec's header. A page's "lacing" gives the sizes of its pieces: a packet is a run of pieces of 255
bytes and one shorter piece, and may go on over several pages.

libsndfile stops at the first end flag, and closes up a jump in time. Both libraries pass over a
page that is damaged or lost.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from featkit._audio.base import FETCH_AGAIN_HINT, BadAudio
from featkit._audio.decoding import LinkPiece, splice
from featkit._io.stores import ByteStore, StoreAsFile, read_chunks

MAGIC = b"OggS"
# The samples in a frame of Opus at 48 kHz, by the top five bits of its packet.
OPUS_FRAME_SAMPLES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4

# The magic, the flags, the time, the stream's serial number, the page's number, the checksum, and
# the length of the lacing.
_PAGE_HEADER = struct.Struct("<4sxBqIIIB")
_FLAGS_OFFSET = 5
_CHECKSUM_OFFSET = 22
_FIRST_PAGE_FLAG = 2
_LAST_PAGE_FLAG = 4
_FULL_PIECE = 255  # in the lacing: the packet goes on

_MIN_JUMP_SAMPLES = 480  # Times that came from another container are rounded by less.
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class OggCodec(NamedTuple):
    name: str  # "opus" or "vorbis"
    rate: int  # For Opus, this is the rate of the audio that was encoded.
    channels: int
    has_vorbis_order: bool  # of the channels, as opposed to WAV's order
    is_one_opus_stream: bool = False  # Otherwise each packet holds those of several streams.


class _OggPage(NamedTuple):
    offset: int  # in the file
    flags: int
    time: int  # in samples, at the end of the last packet that ends here; -1 if none does
    serial: int  # of its stream
    number: int
    lacing: bytes
    contents: bytes  # of the whole page

    @property
    def body(self) -> bytes:
        return self.contents[_PAGE_HEADER.size + len(self.lacing) :]

    def start_with_flags(self, flags: int) -> bytes:
        """Return the page up to the end of its checksum, as it would be with other flags."""
        page = self.contents[:_FLAGS_OFFSET] + bytes([flags]) + self.contents[_FLAGS_OFFSET + 1 :]
        return page[:_CHECKSUM_OFFSET] + _checksum(page).to_bytes(4, "little")


class _OggStream:
    """Compares the times of a stream's pages with the samples that its packets hold."""

    def __init__(self, first_page: _OggPage) -> None:
        self.codec_header = first_page.body
        self.last_page = first_page
        self.time = 0  # of the last page that has one
        self.samples = 0  # in the packets so far. For Vorbis this is an upper bound.
        self.drift = 0  # how far the times have run ahead of the samples
        self.has_jump = False  # whether one page ran far ahead
        # Whether the times agree with the samples on all pages but the last, which may be trimmed.
        self.is_exact = False
        self._unfinished_samples = 0  # in an Opus packet that goes on in the next page

    def add(self, page: _OggPage) -> None:
        if self.codec_header.startswith(b"OpusHead"):
            samples = self._count_opus_samples(page)
        else:
            samples = self._bound_vorbis_samples(page)
        if page.time > 0:
            self.samples += samples
            if self.time:  # The first time may be anything, as in a recording of a broadcast.
                self.is_exact = self.drift == 0
                page_drift = page.time - self.time - samples
                self.drift += page_drift
                self.has_jump |= page_drift >= _MIN_JUMP_SAMPLES
            self.time = page.time
        self.last_page = page

    def _bound_vorbis_samples(self, page: _OggPage) -> int:
        """Return the most samples that the packets which end on this page can hold."""
        packets = len(page.lacing) - page.lacing.count(_FULL_PIECE)
        longest_block = 1 << (int.from_bytes(self.codec_header[28:29]) >> 4)
        return packets * longest_block // 2  # Blocks overlap by half.

    def _count_opus_samples(self, page: _OggPage) -> int:
        """Return the samples in the packets that end on this page."""
        body = page.body + b"\0"  # A damaged packet may lack its second byte.
        offset = total = 0
        packet_samples = self._unfinished_samples
        for size in page.lacing:
            if size and not packet_samples:
                # The low two bits of a packet's first byte say how many frames it has: one for 0,
                # two for 1 or 2, and for 3 as many as the second byte says.
                code = body[offset] & 3
                frames = body[offset + 1] & 63 if code == 3 else (1, 2, 2)[code]
                packet_samples = frames * OPUS_FRAME_SAMPLES[body[offset] >> 3]
            if size < _FULL_PIECE:
                total += packet_samples
                packet_samples = 0
            offset += size
        self._unfinished_samples = packet_samples
        return total


@dataclass
class OggLink:
    """The pages of one of the files that may have been chained."""

    start: int  # in bytes
    stop: int = 0
    streams: dict[int, _OggStream] = field(default_factory=dict)  # by their serial numbers
    patches: dict[int, bytes] = field(default_factory=dict)  # that mend end flags, by their offset

    @property
    def codec(self) -> OggCodec | None:
        """The codec of a link that is one stream of Opus or Vorbis, with no gap in its times.

        This is None for any other link, which only FFmpeg can be trusted with.
        """
        stream, *other_streams = self.streams.values()
        if other_streams or stream.has_jump or stream.drift > 0 or not stream.time:
            return None
        header = stream.codec_header.ljust(19)
        rate = int.from_bytes(header[12:16], "little")  # Both codecs have it here.
        if header.startswith(b"OpusHead"):
            channels = header[9]
            mapping_family = header[18]
            has_one_stream = mapping_family == 0 or header[19:20] == b"\1"
            return OggCodec(
                "opus",
                rate,
                channels,
                has_vorbis_order=mapping_family == 1,
                is_one_opus_stream=channels <= 2 and has_one_stream,
            )
        if header.startswith(b"\1vorbis"):
            return OggCodec("vorbis", rate, channels=header[11], has_vorbis_order=True)
        return None

    @property
    def exact_opus_length(self) -> int:
        """The samples of an Opus link, with its initial padding, or 0 if its times leave doubt."""
        [stream] = self.streams.values()
        return stream.samples + stream.drift if stream.is_exact else 0

    def patch_flags(self, page: _OggPage, flags: int) -> None:
        self.patches[page.offset] = page.start_with_flags(flags)

    def store(self, data: ByteStore) -> ByteStore:
        """Return the link's pages with their patches, given the `data` in which it was found."""
        pieces: list[LinkPiece] = []
        start = self.start
        for offset, patch in sorted(self.patches.items()):
            pieces += [range(start, offset), patch]
            start = offset + len(patch)
        return splice(data, [*pieces, range(start, self.stop)])


def find_links(data: ByteStore) -> tuple[list[OggLink], str]:
    """Return the links of a file, with their end flags where they belong, and a remark or "".

    Raises `BadAudio` if a page is damaged, lost or out of order.
    """
    links: list[OggLink] = []
    remark = ""
    follows_first_page = False
    for page in _walk_pages(data):
        is_first_page = bool(page.flags & _FIRST_PAGE_FLAG)
        if is_first_page:
            if not follows_first_page:  # The first pages of a link's streams stand together.
                links.append(OggLink(page.offset))
            links[-1].streams[page.serial] = _OggStream(page)
        else:
            page_remark = _add_later_page(links[-1] if links else OggLink(0), page)
            remark = remark or page_remark
        links[-1].stop = page.offset + len(page.contents)
        follows_first_page = is_first_page

    for link in links:
        is_followed_by_junk = link is links[-1] and link.stop < data.size
        for stream in link.streams.values():
            page = stream.last_page
            if page.flags & _LAST_PAGE_FLAG:
                continue
            if is_followed_by_junk or page.lacing.endswith(bytes([_FULL_PIECE])):
                raise BadAudio("truncated or damaged: its Ogg stream has no end", FETCH_AGAIN_HINT)
            link.patch_flags(page, page.flags | _LAST_PAGE_FLAG)
            remark = remark or "its Ogg stream has no end flag, so it may have been cut short"
    return links, remark


def _add_later_page(link: OggLink, page: _OggPage) -> str:
    """Add a page that is not the first of its stream. Returns a remark or ""."""
    stream = link.streams.get(page.serial)
    is_in_order = stream is not None and page.number == stream.last_page.number + 1
    if not stream or (stream.time and not is_in_order):
        cause = f"damaged: Ogg pages are lost or out of order at byte {page.offset}"
        raise BadAudio(cause, FETCH_AGAIN_HINT)
    # A recording of a broadcast has the headers, and then the pages from where it tuned in.
    remark = "" if is_in_order else "its Ogg stream lacks its first pages"
    previous = stream.last_page
    if previous.flags & _LAST_PAGE_FLAG:
        link.patch_flags(previous, previous.flags ^ _LAST_PAGE_FLAG)
        remark = remark or "its Ogg stream goes on after its end flag"
    stream.add(page)
    return remark


def read_packets(data: ByteStore) -> Iterator[bytes]:
    """Yield the packets of a link that has one stream."""
    unfinished = b""  # the part of a packet that lay on earlier pages
    for page in _walk_pages(data):
        body = page.body
        start = stop = 0
        for size in page.lacing:
            stop += size
            if size < _FULL_PIECE:
                yield unfinished + body[start:stop]
                unfinished = b""
                start = stop
        unfinished += body[start:]


def _walk_pages(data: ByteStore) -> Iterator[_OggPage]:
    """Yield each page, after checking its checksum.

    Other bytes, such as tags, are passed over. The pages' numbers tell whether any is missing.
    """
    file = io.BufferedReader(StoreAsFile(data), 2**16)
    offset = 0
    while header := file.read(_PAGE_HEADER.size):
        if not header.startswith(MAGIC):
            offset = file.seek(_find_next_page(data, offset))
            continue
        fields = _PAGE_HEADER.unpack(header.ljust(_PAGE_HEADER.size))
        _, flags, time, serial, number, checksum, lacing_size = fields
        lacing = file.read(lacing_size)
        body_size = sum(lacing)
        contents = header + lacing + file.read(body_size)
        if len(contents) < _PAGE_HEADER.size + lacing_size + body_size:
            raise BadAudio("truncated or damaged: its last Ogg page is cut short", FETCH_AGAIN_HINT)
        if _checksum(contents) != checksum:
            cause = f"damaged: its Ogg page at byte {offset} fails its checksum"
            raise BadAudio(cause, FETCH_AGAIN_HINT)
        yield _OggPage(offset, flags, time, serial, number, lacing, contents)
        offset += len(contents)


def _find_next_page(data: ByteStore, offset: int) -> int:
    """Return where the magic next occurs from `offset` on, or else the size of the data."""
    overlap = b""  # The magic may straddle two chunks.
    for chunk in read_chunks(data, offset, data.size - offset):
        position = (overlap + chunk).find(MAGIC)
        if position >= 0:
            return offset - len(overlap) + position
        overlap = chunk[-3:]
        offset += len(chunk)
    return data.size


def _checksum(page: bytes) -> int:
    """Return Ogg's CRC-32 of a page, whose own checksum counts as zeros.

    It is zlib's CRC with the bits in the other order and none inverted, so zlib can do the work.
    """
    zeroed = page[:_CHECKSUM_OFFSET] + bytes(4) + page[_CHECKSUM_OFFSET + 4 :]
    mirrored = zlib.crc32(zeroed.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{mirrored:032b}"[::-1], 2)
