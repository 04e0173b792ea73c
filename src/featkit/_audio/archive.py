"""Archives of audio: a key, a space, and a whole file, bare from Kaldi or framed by ESPnet."""

from featkit._audio import wav
from featkit._audio.base import BadAudio
from featkit._streams import espnet
from featkit._streams.cursor import Cursor
from featkit._streams.stores import Store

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


def step_over(cursor: Cursor) -> tuple[int, Store]:
    """The size of the audio file at the cursor, and the store that has it."""
    skipped, size = entry_extent(cursor.peek(HEAD_BYTES))
    cursor.read(skipped)
    return size, cursor.take(size)[0]
