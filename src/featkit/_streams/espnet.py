"""The entries that only kaldiio defines, as ESPnet writes them. No other module imports kaldiio.

Its licence allows evaluation only, so everything else must work without it. A NumPy or audio entry
is a tag, the width of a length, that length in little-endian bytes, and then a whole file.
"""

import io
from typing import Any

from featkit._errors import DataError, JobError

NUMPY, AUDIO = b"NPY", b"AUDIO"
HEAD_BYTES = len(AUDIO) + 9


def framing(head: bytes) -> tuple[int, int]:
    """The sizes of the framing and of the file in it, for an entry that starts with a tag."""
    start = len(AUDIO if head.startswith(AUDIO) else NUMPY) + 1
    width = head[start - 1] if len(head) >= start else 0
    if not 1 <= width <= 8 or len(head) < start + width:
        raise DataError("the entry's length is damaged or cut short")
    return start + width, int.from_bytes(head[start : start + width], "little")


def decode(entry: bytes) -> Any:
    """An array, or (rate, samples). The caller has made sure that the entry is not a pickle."""
    try:
        import kaldiio
    except ImportError:
        raise JobError("this entry is in kaldiio's own format", "Install kaldiio.") from None
    try:
        return next(iter(kaldiio.load_ark(io.BytesIO(b"key " + entry))))[1]
    except Exception as error:  # It documents none of its errors.
        raise DataError(f"kaldiio cannot read it: {error}") from None
