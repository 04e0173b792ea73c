"""Seeds and checks for the records of parts."""

import zlib

from featkit._parts.records import PartRecord
from tests.support.files import ROOT


def seeds():
    for path in sorted(ROOT.glob("tests/data/part-v*/data/.featkit/*.record")):
        yield path.read_bytes()


def parse(data):
    """As it is, and with a checksum that lets it through to the JSON."""
    body = data.partition(b"\n")[2]
    for contents in (data, b"featkit-part 2 %08x\n%s" % (zlib.crc32(body), body)):
        if record := PartRecord.decode(contents):
            assert PartRecord.decode(record.encode()).encode() == record.encode()
