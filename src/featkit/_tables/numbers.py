"""Tables with one number for each key, such as utt2dur."""

import struct
from collections.abc import Iterable

from featkit._errors import UsageError
from featkit._streams.framing import BINARY
from featkit._streams.names import parse_write, to_bytes
from featkit._streams.outputs import Outputs
from featkit._streams.replacing import NUMBERS
from featkit._streams.stream_sink import StreamSink


class NumberWriter:
    """Writes text, unless it is given a specifier without `,t`."""

    def __init__(self, outputs: Outputs, destination: str) -> None:
        specifier = parse_write(destination)
        if specifier.scp is not None:
            raise UsageError(f"{destination}: a table of numbers has no index", "Use ark,t:FILE.")
        self._binary = specifier.kind == "ark" and not specifier.text
        self._listing = outputs.listing(specifier.name, NUMBERS)
        self._flushes = specifier.flush and isinstance(self._listing.sink, StreamSink)
        outputs.is_awaited |= self._flushes

    def write(self, entries: Iterable[tuple[str, float]]) -> None:
        self._listing.write([to_bytes(key) + b" " + self._encode(value) for key, value in entries])
        if self._flushes:
            self._listing.flush()

    def _encode(self, number: float) -> bytes:
        whole = isinstance(number, int)
        if self._binary:
            return BINARY + struct.pack("<bi" if whole else "<bf", 4, number)
        return (b"%d \n" if whole else b"%.7g \n") % number
