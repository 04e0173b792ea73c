"""An archive is entries in a row: a key, one space, then a value that tells its own length."""

import io
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from featkit import _limits as limits
from featkit._errors import DataError, EntryError, JobError, with_location
from featkit._io.cursor import ByteCursor
from featkit._io.specifiers import ASCII_SPACE, from_bytes, to_bytes

T = TypeVar("T")

BINARY_MARK = b"\0B"  # opens a value in Kaldi's binary form

# The last entry of a stream whose writer failed. It is cut short, so that every reader fails too.
FAILED_KEY = "featkit-failed"
FAILED_ENTRY = FAILED_KEY.encode() + b" " + BINARY_MARK + b"FM \4"

# Kaldi refuses the same: white space and the other ASCII control characters.
FORBIDDEN_IN_KEY = re.compile(r"[\x00-\x20\x7f]")


def key_problem(key: str) -> str:
    """Why an archive cannot hold this key, or nothing."""
    if not key:
        return "the key is empty"
    if len(key) > limits.KEY_BYTES // 4 and len(to_bytes(key)) > limits.KEY_BYTES:
        return f"the key {key[:40]}... is longer than {limits.KEY_BYTES} bytes"
    if unfit := FORBIDDEN_IN_KEY.search(key):
        kind = "white space" if unfit[0] in ASCII_SPACE else "a control character"
        return f"the key '{key}' contains {kind}, which an archive cannot hold"
    return ""


def archive_entries(
    cursor: ByteCursor,
    name: str,
    read: Callable[[ByteCursor], T],
    twice: Callable[[str, str], None],
    seen: set[str],
) -> Iterator[tuple[str, int, T]]:
    """Each new key, the offset of its value, and what `read` makes of that.

    Damage hides where the next entry starts, so it ends the walk with an error. A key that has been
    `seen` goes to `twice`, with its place.
    """
    while True:
        key, where = None, f"{name}: at byte {cursor.position}"
        try:
            if (key := _next_key(cursor)) is None:
                return
            where = f"{name}: {key} at byte {(offset := cursor.position)}"
            value = read(cursor)
        except DataError as error:
            if isinstance(error, JobError):
                raise with_location(error, where) from None
            if not seen and (key or "").startswith('{"'):
                hint = "cmvn and pack take a pipe for AUDIO with --features fbank, inspect a file."
                raise EntryError(f"{name} is a JSON manifest, not features", hint) from None
            raise EntryError(f"{where}: {error.message}", error.hint, key or "") from None
        if key in seen:
            twice(key, where)
        else:
            seen.add(key)
            yield key, offset, value


def _next_key(cursor: ByteCursor) -> str | None:
    """Read a key and the space after it. None at the end of the archive."""
    blank = 0
    while (first := cursor.peek(1)).isspace():
        cursor.read(1)
        if (blank := blank + 1) > limits.BLANK_RUN:
            cause = f"it has more than {limits.BLANK_RUN} characters of white space in a row"
            raise DataError(cause, "Is this an archive?")
    if not first:
        return None
    word = cursor.until(b" ", limits.KEY_BYTES)
    key = from_bytes(word[:-1]).removeprefix("\ufeff")
    if key_problem(key):
        raise DataError(
            "there is no key where one should start",
            "Is this an archive? Read a gzipped one as 'ark:gunzip -c FILE |'.",
        )
    if not word.endswith(b" "):
        raise DataError("the archive ends in the middle of a key")
    if key == FAILED_KEY:
        raise DataError("the featkit that wrote this stream failed", "See its own message.")
    return key


# MERGED: The entries that only kaldiio defines, as ESPnet writes them. No other module imports kaldiio.
# MERGED: Its licence allows evaluation only, so everything else must work without it. A NumPy or audio entry
# MERGED: is a tag, the width of a length, that length in little-endian bytes, and then a whole file.


KALDIIO_NUMPY_TAG, KALDIIO_AUDIO_TAG = b"NPY", b"AUDIO"
KALDIIO_HEAD_BYTES = len(KALDIIO_AUDIO_TAG) + 9


def kaldiio_entry_sizes(head: bytes) -> tuple[int, int]:
    """The sizes of the framing and of the file in it, for an entry that starts with a tag."""
    start = len(KALDIIO_AUDIO_TAG if head.startswith(KALDIIO_AUDIO_TAG) else KALDIIO_NUMPY_TAG) + 1
    width = head[start - 1] if len(head) >= start else 0
    if not 1 <= width <= 8 or len(head) < start + width:
        raise DataError("the entry's length is damaged or cut short")
    return start + width, int.from_bytes(head[start : start + width], "little")


def decode_kaldiio_entry(entry: bytes) -> Any:
    """An array, or (rate, samples). The caller has made sure that the entry is not a pickle."""
    try:
        import kaldiio
    except ImportError:
        raise JobError("this entry is in kaldiio's own format", "Install kaldiio.") from None
    try:
        return next(iter(kaldiio.load_ark(io.BytesIO(b"key " + entry))))[1]
    except Exception as error:  # It documents none of its errors.
        raise DataError(f"kaldiio cannot read it: {error}") from None
