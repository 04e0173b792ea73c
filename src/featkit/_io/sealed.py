"""The envelope of featkit's small records: a line `FORMAT VERSION CRC32`, and then JSON."""

import json
import zlib
from typing import Any


def seal_json(form: bytes, fields: dict[str, Any]) -> bytes:
    """`form` is the format's name and version, such as `featkit-part 2`."""
    body = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
    return b"%s %08x\n%s" % (form, zlib.crc32(body), body)


def unseal_json(form: bytes, contents: bytes) -> Any:
    """None if the contents are damaged, or of another format or version."""
    if not contents.startswith(form):
        return None
    heading, _, body = contents.partition(b"\n")
    try:
        return json.loads(body) if heading == b"%s %08x" % (form, zlib.crc32(body)) else None
    except (ValueError, RecursionError):
        return None
