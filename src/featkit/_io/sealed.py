"""The envelope of featkit's small records, such as that of a finished part.

A record decides whether work is done again, so a damaged one must never be believed. Its first line
has the format's name and version and the CRC-32 of the rest, which is JSON:

    FORMAT VERSION CRC32
    {"field":…}
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any


def seal_json(form: bytes, fields: Mapping[str, object]) -> bytes:
    """The contents of a record. `form` is the format's name and version: `featkit-part 2`."""
    body = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
    return _heading(form, body) + b"\n" + body


def unseal_json(form: bytes, contents: bytes) -> Any:
    """The fields of a record, or None if it is damaged, or of another format or version."""
    if not contents.startswith(form):
        return None
    heading, _, body = contents.partition(b"\n")
    if heading != _heading(form, body):
        return None
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


def _heading(form: bytes, body: bytes) -> bytes:
    return b"%s %08x" % (form, zlib.crc32(body))
