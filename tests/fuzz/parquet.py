"""Seeds and checks for tables of features in Parquet and Arrow."""

import json
from pathlib import Path

import numpy as np

import featkit
from featkit._io.stores import MemoryStore
from featkit._tables.parquet import trailer
from tests.fuzz.tables import _read_every_way
from tests.support.files import write

_MATRIX = np.float32([[1, 2, 3], [4, 5, 6], [4, 5, 6]])
_FORGED = b"?"  # Such an input is a page index and a directory, which get valid checksums.


def _write_own():
    with featkit.write("own.parquet", frame_rate=50) as out:
        out.add("a", _MATRIX, text="some words", speaker="s")
        out["b"] = _MATRIX[:0]
    return Path("own.parquet").read_bytes()


def seeds():
    import pyarrow.ipc
    import pyarrow.parquet

    yield (own := _write_own())
    table = pyarrow.table({"key": ["a", "b"], "feats": [_MATRIX.tolist(), None], "text": ["x", ""]})
    for settings in ({"compression": "none"}, {"data_page_version": "2.0", "row_group_size": 1}):
        pyarrow.parquet.write_table(table, "a.parquet", store_schema=False, **settings)
        yield Path("a.parquet").read_bytes()
    with pyarrow.ipc.new_stream("a.arrow", table.schema) as file:
        file.write_table(table)
    yield Path("a.arrow").read_bytes()
    page_index = trailer.read_trailer(MemoryStore(own)).pages.tobytes()
    yield _FORGED + json.dumps(["float32", [3]]).encode() + b"\n" + page_index


def _forged(data):
    """Without this, no index but the seed's would ever get past its checksum."""
    type_text, _, page_index = data.partition(b"\n")
    try:
        dtype, frame_shape = json.loads(type_text)
    except (ValueError, TypeError, RecursionError):
        return b""
    own = Path("own.parquet").read_bytes()
    footer = own[-8 - int.from_bytes(own[-8:-4], "little") : -8]
    feats = trailer.FeatsType(type("Named", (), {"name": dtype}), frame_shape)
    return own + b"".join(trailer.encode_ending(feats, page_index, b"", footer))


def parse(data):
    name = write("a.parquet", _forged(data[1:]) if data.startswith(_FORGED) else data)
    featkit.inspect(name, jobs=1)
    _read_every_way(name)
