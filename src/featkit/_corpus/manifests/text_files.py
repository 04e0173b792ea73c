"""A transcript that has a file to itself, which a row of a manifest names."""

import os

from featkit import _limits as limits
from featkit._corpus.reading import UnsupportedUtterance
from featkit._errors import DataError, raise_unless_skippable
from featkit._io.inputs import Inputs
from featkit._io.specifiers import from_bytes, input_command, to_bytes

_HINT = "Fix the path, or put the transcript in the manifest as its text."


def read_text_file(name: str, inputs: Inputs) -> str:
    """Raises `UnsupportedUtterance` unless the name is that of a plain file of text."""
    path = os.fsdecode(to_bytes(name))
    if input_command(path) is not None or not os.path.isfile(path):
        raise UnsupportedUtterance(f"has its text in {name}, which is no file", _HINT)
    try:
        with inputs.open(path) as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(min(size, limits.RECORD_CHARACTERS))
    except DataError as error:
        raise_unless_skippable(error)
        raise UnsupportedUtterance(f"has no text: {error.message}", _HINT) from None
    if size > limits.RECORD_CHARACTERS or b"\0" in data:
        cause = f"has its text in {name}, which is too large or is not UTF-8"
        raise UnsupportedUtterance(cause, _HINT)
    return from_bytes(data).removeprefix("\ufeff").strip()
