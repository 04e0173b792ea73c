"""Archives of audio: a key, a space, and a whole file, bare from Kaldi or framed by ESPnet."""

from collections.abc import Iterator
from typing import IO

from featkit._audio import wav
from featkit._audio.base import BadAudio
from featkit._errors import DataError, in_archive
from featkit._streams import espnet
from featkit._streams.cursor import StreamCursor
from featkit._streams.framing import next_key
from featkit._streams.spool import BLOCK, Spool, Tape

HEAD_BYTES = espnet.HEAD_BYTES


def entry_extent(head: bytes) -> tuple[int, int]:
    """Where the audio file starts in the entry that opens with these bytes, and its size."""
    if len(head) < HEAD_BYTES:
        raise BadAudio("the archive ends here", "Look for an error in the program that wrote it.")
    if head.startswith(espnet.AUDIO) and 1 <= head[len(espnet.AUDIO)] <= 8:
        return espnet.framing(head)
    if not head.startswith(b"RIFF"):
        raise BadAudio("no WAV file starts here", "Check that this is an archive of audio.")
    size = int.from_bytes(head[4:8], "little")
    if not 4 < size < wav.UNKNOWN_FROM:
        raise BadAudio("this WAV file does not state its length", "Write it with wav-copy.")
    return 0, 8 + size


def read_archive(stream: IO[bytes], name: str, spool: Spool) -> Iterator[tuple[str, Tape]]:
    """A damaged entry hides where the next one starts, so it always ends the job."""
    cursor = StreamCursor(stream)
    while True:
        key, where = None, f"{name}: at byte {cursor.position}"
        try:
            if (key := next_key(cursor)) is None:
                return
            where = f"{name}: {key} at byte {cursor.position}"
            skipped, size = entry_extent(cursor.peek(HEAD_BYTES))
            cursor.read(skipped)
            tape = spool.record(_blocks(cursor, size))
        except DataError as error:
            raise in_archive(error, where, key) from None
        yield key, tape


def _blocks(cursor: StreamCursor, size: int) -> Iterator[bytes]:
    for start in range(0, size, BLOCK):
        yield cursor.read_large(min(BLOCK, size - start))
