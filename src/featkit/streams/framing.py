"""An archive is entries in a row: a key, one space, then a value that tells its own length."""

import re
from typing import IO

from featkit import limits
from featkit.errors import DataError
from featkit.streams.names import SPACE, from_bytes, to_bytes

BINARY = b"\0B"  # opens a value in Kaldi's binary form

# The last entry of a stream whose writer failed. It is cut short, so that every reader fails too.
FAILED_KEY = "featkit-failed"
FAILED_ENTRY = FAILED_KEY.encode() + b" " + BINARY + b"FM \4"

# Kaldi refuses the same: white space and the other ASCII control characters.
_UNFIT = re.compile(r"[\x00-\x20\x7f]")


def key_problem(key: str) -> str:
    """Why an archive cannot hold this key, or nothing."""
    if not key:
        return "the key is empty"
    if len(key) > limits.KEY_BYTES // 4 and len(to_bytes(key)) > limits.KEY_BYTES:
        return f"the key {key[:40]}... is longer than {limits.KEY_BYTES} bytes"
    if unfit := _UNFIT.search(key):
        kind = "white space" if unfit[0] in SPACE else "a control character"
        return f"the key '{key}' contains {kind}, which an archive cannot hold"
    return ""


def read_key(stream: IO[bytes]) -> tuple[str | None, int]:
    """The next key, or None at the end; and how many bytes were read, with the space after it."""
    key, count = bytearray(), 0
    while byte := stream.read(1):
        count += 1
        if byte == b" " and key:
            return from_bytes(bytes(key)), count
        if key or not byte.isspace():
            key += byte
            if byte < b" " or len(key) > limits.KEY_BYTES:
                raise DataError("there is no key where one should start")
    if key:
        raise DataError("the archive ends in the middle of a key")
    return None, count
