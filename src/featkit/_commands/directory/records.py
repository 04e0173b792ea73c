"""The record of a finished part: a line `featkit-part VERSION CRC32`, and then JSON."""

import dataclasses
import json
import zlib
from dataclasses import dataclass, field
from typing import Any

from featkit._commands.settings import Settings

VERSION = 1


@dataclass(kw_only=True)
class Record:
    # What the part was made from.
    parts: int
    inputs: str
    options: dict[str, Any]
    # Who made it. The back ends agree within tolerance, so a change here makes no part stale.
    featkit: str
    device: str = ""
    backend: str = ""
    # The size and the time of change of the archive, and of the statistics.
    files: list[list[int]] = field(default_factory=list)
    # What they hold: an item for each utterance.
    columns: int = 0
    keys: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    frames: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    rates: list[int] = field(default_factory=list)
    # What they lack: [key, reason], and [key, message, hint].
    filtered: list[list[str]] = field(default_factory=list)
    bad: list[list[str]] = field(default_factory=list)

    def encode(self) -> bytes:
        body = json.dumps(vars(self), separators=(",", ":")).encode() + b"\n"
        return _heading(body) + b"\n" + body


def decode(contents: bytes) -> Record | None:
    """None if it is damaged or of a later version. Its part is then made again."""
    heading, _, body = contents.partition(b"\n")
    try:
        return Record(**json.loads(body)) if heading == _heading(body) else None
    except (ValueError, TypeError, RecursionError):
        return None


def _heading(body: bytes) -> bytes:
    return b"featkit-part %d %08x" % (VERSION, zlib.crc32(body))


def recorded_options(settings: Settings) -> dict[str, Any]:
    """Those that shape an archive. Defaults are left out, so that a new option stales nothing."""
    # The warps that these two name are part of the inputs.
    inputs = dataclasses.replace(settings.inputs, vtln_map="", utt2spk="")
    options = {
        name: getattr(group, name)
        for group in (settings.features, inputs)
        for name, declared in group.fields().items()
        if getattr(group, name) != declared.default
    }
    if settings.run.compress:
        options["compression_method"] = settings.run.compression_method
    return options
