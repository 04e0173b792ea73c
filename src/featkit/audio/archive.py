"""WAV archives, as extract-segments and wav-copy write them: a key, a space, a whole WAV file."""

from collections.abc import Iterator
from typing import IO

from featkit.audio import wav
from featkit.audio.base import BadAudio
from featkit.errors import DataError
from featkit.streams.framing import FAILED_KEY, read_key
from featkit.streams.spool import BLOCK, Spool, Tape

HEAD_BYTES = 8


def entry_size(head: bytes) -> int:
    """The size of the WAV file that starts with these bytes."""
    if len(head) < HEAD_BYTES:
        raise BadAudio("the archive ends here", "Look for an error in the program that wrote it.")
    if not head.startswith(b"RIFF"):
        raise BadAudio("no WAV file starts here", "Check that this is an archive of audio.")
    size = int.from_bytes(head[4:], "little")
    if not 4 < size < wav.UNKNOWN_FROM:
        raise BadAudio("this WAV file does not state its length", "Write it with wav-copy.")
    return HEAD_BYTES + size


def read_archive(stream: IO[bytes], name: str, spool: Spool) -> Iterator[tuple[str, Tape]]:
    """A damaged entry hides where the next one starts, so it always ends the job."""
    offset = 0
    while True:
        key = None
        try:
            key, count = read_key(stream)
            if key is None:
                return
            if key == FAILED_KEY:
                raise BadAudio("the featkit that wrote this stream failed")
            offset += count
            tape = spool.record(_entry(stream))
        except BadAudio as error:
            raise DataError(
                f"{name}: {key} at byte {offset}: {error.message}", error.hint
            ) from None
        except DataError as error:
            if key is not None:
                raise
            hint = "Check that this is an archive of audio."
            raise DataError(f"{name}: at byte {offset}: {error.message}", hint) from None
        offset += tape.size
        yield key, tape


def _entry(stream: IO[bytes]) -> Iterator[bytes]:
    head = stream.read(HEAD_BYTES)
    missing = entry_size(head) - HEAD_BYTES
    yield head
    while missing:
        if not (block := stream.read(min(missing, BLOCK))):
            raise BadAudio(
                f"the archive ends {missing} bytes before this entry does",
                "Look for an error in the program that wrote it.",
            )
        missing -= len(block)
        yield block
