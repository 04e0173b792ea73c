"""An archive is entries in a row: a key, one space, then a value that tells its own length."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from featkit import _limits as limits
from featkit._errors import DataError, EntryError, JobError, located
from featkit._streams.cursor import Cursor
from featkit._streams.names import SPACE, from_bytes, to_bytes

T = TypeVar("T")

BINARY = b"\0B"  # opens a value in Kaldi's binary form

# The last entry of a stream whose writer failed. It is cut short, so that every reader fails too.
FAILED_KEY = "featkit-failed"
FAILED_ENTRY = FAILED_KEY.encode() + b" " + BINARY + b"FM \4"

# Kaldi refuses the same: white space and the other ASCII control characters.
UNFIT = re.compile(r"[\x00-\x20\x7f]")


def key_problem(key: str) -> str:
    """Why an archive cannot hold this key, or nothing."""
    if not key:
        return "the key is empty"
    if len(key) > limits.KEY_BYTES // 4 and len(to_bytes(key)) > limits.KEY_BYTES:
        return f"the key {key[:40]}... is longer than {limits.KEY_BYTES} bytes"
    if unfit := UNFIT.search(key):
        kind = "white space" if unfit[0] in SPACE else "a control character"
        return f"the key '{key}' contains {kind}, which an archive cannot hold"
    return ""


def entries(
    cursor: Cursor,
    name: str,
    read: Callable[[Cursor], T],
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
                raise located(error, where) from None
            if not seen and (key or "").startswith('{"'):
                hint = "cmvn and pack take a pipe for AUDIO with --features fbank, inspect a file."
                raise EntryError(f"{name} is a JSON manifest, not features", hint) from None
            raise EntryError(f"{where}: {error.message}", error.hint, key or "") from None
        if key in seen:
            twice(key, where)
        else:
            seen.add(key)
            yield key, offset, value


def _next_key(cursor: Cursor) -> str | None:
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
