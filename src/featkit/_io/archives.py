"""The framing of a Kaldi archive, which archives of features and of audio share.

An archive is entries in a row, with no header and no index. An entry is a key, one space, and then
a value that tells its own length:

    utt1 <value>utt2 <value>…

The values themselves are parsed in `_tables` and `_audio`. Only the two kinds that kaldiio adds to
the format are handled here, because both packages need them.
"""

import io
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from featkit import _limits as limits
from featkit._errors import DataError, EntryError, JobError, with_location
from featkit._io.cursor import ByteCursor
from featkit._io.specifiers import ASCII_SPACE, from_bytes, to_bytes

Parsed = TypeVar("Parsed")

BINARY_MARK = b"\0B"  # opens a value in Kaldi's binary form

# A featkit that fails ends its output pipe with this entry. The entry is cut short, so that any
# reader fails too, Kaldi's included, and does not take the stream for complete. `FM ` is the
# type of a float matrix, and `\4` announces its number of rows in 4 bytes, which never come.
_FAILED_KEY = "featkit-failed"
FAILED_ENTRY = _FAILED_KEY.encode() + b" " + BINARY_MARK + b"FM \4"

# White space and the other ASCII control characters. Kaldi refuses the same.
FORBIDDEN_IN_KEY = re.compile(r"[\x00-\x20\x7f]")


def key_problem(key: str) -> str:
    """Why an archive cannot hold this key, or "" if it can."""
    if not key:
        return "the key is empty"
    # A character has at most 4 bytes, so a usual key need not be encoded.
    if len(key) > limits.KEY_BYTES // 4 and len(to_bytes(key)) > limits.KEY_BYTES:
        return f"the key {key[:40]}... is longer than {limits.KEY_BYTES} bytes"
    if forbidden := FORBIDDEN_IN_KEY.search(key):
        what = "white space" if forbidden[0] in ASCII_SPACE else "a control character"
        return f"the key '{key}' contains {what}, which an archive cannot hold"
    return ""


def archive_entries(
    cursor: ByteCursor,
    name: str,
    read_value: Callable[[ByteCursor], Parsed],
    on_repeated_key: Callable[[str, str], None],
    seen: set[str],
) -> Iterator[tuple[str, int, Parsed]]:
    """Each entry's key, the offset of its value, and what `read_value` makes of the value.

    Keys are added to `seen`. One that is there already is not yielded, but goes to
    `on_repeated_key` with its place. Damage hides where the next entry starts, so it ends the walk
    with an `EntryError`.
    """
    while True:
        key = None
        place = f"{name}: at byte {cursor.position}"
        try:
            key = _read_key(cursor)
            if key is None:
                return
            offset = cursor.position
            place = f"{name}: {key} at byte {offset}"
            value = read_value(cursor)
        except JobError as error:
            raise with_location(error, place) from None
        except DataError as error:
            if not seen and (key or "").startswith('{"'):
                hint = (
                    "To pipe a manifest to cmvn or pack, add --features fbank. "
                    "inspect needs a file."
                )
                raise EntryError(f"{name} is a JSON manifest, not features", hint) from None
            raise EntryError(f"{place}: {error.message}", error.hint, key or "") from None
        if key in seen:
            on_repeated_key(key, place)
        else:
            seen.add(key)
            yield key, offset, value


def _read_key(cursor: ByteCursor) -> str | None:
    """Read any white space, a key, and the space after it. Return None at the archive's end."""
    blanks = 0
    while (first_byte := cursor.peek(1)).isspace():
        cursor.read(1)
        blanks += 1
        if blanks > limits.BLANK_RUN:
            cause = f"it has more than {limits.BLANK_RUN} characters of white space in a row"
            raise DataError(cause, "Is this an archive?")
    if not first_byte:
        return None

    key_and_space = cursor.until(b" ", limits.KEY_BYTES)
    key = from_bytes(key_and_space[:-1]).removeprefix("\ufeff")  # An editor's byte-order mark.
    if key_problem(key):
        raise DataError(
            "there is no key where one should start",
            "Is this an archive? Read a gzipped one as 'ark:gunzip -c FILE |'.",
        )
    if not key_and_space.endswith(b" "):
        raise DataError("the archive ends in the middle of a key")
    if key == _FAILED_KEY:
        raise DataError("the featkit that wrote this stream failed", "See its own message.")
    return key


# The values that only kaldiio defines, as ESPnet writes them.
#
# Such a value is a tag, one byte that gives the width of a length, that length in little-endian
# bytes, and then a whole .npy or audio file. kaldiio's licence allows evaluation only, so no other
# module imports it, and everything else must work without it.

KALDIIO_NUMPY_TAG = b"NPY"
KALDIIO_AUDIO_TAG = b"AUDIO"
_WIDEST_LENGTH = 8
KALDIIO_HEAD_BYTES = len(KALDIIO_AUDIO_TAG) + 1 + _WIDEST_LENGTH


def kaldiio_entry_sizes(head: bytes) -> tuple[int, int]:
    """The sizes of the header and of the file after it, for a value that starts with either tag."""
    tag = KALDIIO_AUDIO_TAG if head.startswith(KALDIIO_AUDIO_TAG) else KALDIIO_NUMPY_TAG
    width = head[len(tag)] if len(head) > len(tag) else 0
    length_start = len(tag) + 1
    header_size = length_start + width
    if not 1 <= width <= _WIDEST_LENGTH or len(head) < header_size:
        raise DataError("the entry's length is damaged or cut short")
    return header_size, int.from_bytes(head[length_start:header_size], "little")


def decode_kaldiio_entry(value: bytes) -> Any:
    """An array, or (rate, samples). The caller must have made sure that the value is no pickle."""
    try:
        import kaldiio
    except ImportError:
        raise JobError("this entry is in kaldiio's own format", "Install kaldiio.") from None
    try:
        _, decoded = next(iter(kaldiio.load_ark(io.BytesIO(b"key " + value))))
    except Exception as error:  # kaldiio documents none of its errors.
        raise DataError(f"kaldiio cannot read it: {error}") from None
    return decoded
