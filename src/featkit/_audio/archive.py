"""Archives of audio: a key, a space, and a whole file, bare from Kaldi or framed by ESPnet."""

from featkit._audio import wav
from featkit._audio.base import BadAudio
from featkit._io import archives
from featkit._io.cursor import ByteCursor
from featkit._io.stores import ByteStore

HEAD_BYTES = archives.KALDIIO_HEAD_BYTES


def entry_extent(head: bytes) -> tuple[int, int]:
    """Where the audio file starts in the entry that opens with these bytes, and its size."""
    if len(head) < HEAD_BYTES:
        raise BadAudio("the archive ends here", "Look for an error in the program that wrote it.")
    if (
        head.startswith(archives.KALDIIO_AUDIO_TAG)
        and 1 <= head[len(archives.KALDIIO_AUDIO_TAG)] <= 8
    ):
        return archives.kaldiio_entry_sizes(head)
    if not head.startswith(b"RIFF"):
        raise BadAudio("no WAV file starts here", "Check that this is an archive of audio.")
    size = int.from_bytes(head[4:8], "little")
    if not 4 < size < wav.SMALLEST_PLACEHOLDER_SIZE:
        raise BadAudio("this WAV file does not state its length", "Write it with wav-copy.")
    return 0, 8 + size


def step_over(cursor: ByteCursor) -> tuple[int, ByteStore]:
    """The size of the audio file at the cursor, and the store that has it."""
    skipped, size = entry_extent(cursor.peek(HEAD_BYTES))
    cursor.read(skipped)
    return size, cursor.take(size)[0]
