"""Arrow and Parquet files of audio, and Snappy beside pyarrow's."""

import io
import json

import numpy as np

from featkit._io.snappy import SnappyReader
from featkit._io.stores import MemoryStore
from featkit._io.thrift import read_varint
from tests.support.files import wav_bytes, write

_WAV = wav_bytes(np.arange(450) % 50 * 100)
_FEATURES = {"info": {"features": {"audio": {"_type": "Audio", "sampling_rate": 16000}}}}


def _tables():
    import pyarrow

    write("a.wav", _WAV)
    files = [{"bytes": _WAV, "path": "b.wav"}, {"bytes": None, "path": "a.wav"}]
    metadata = {"huggingface": json.dumps(_FEATURES)}
    yield pyarrow.table({"id": [1, 2], "audio": files, "text": ["a", "b"]}, metadata=metadata)
    yield pyarrow.table({"audio": [_WAV] * 2, "speaker": pyarrow.array("ab").dictionary_encode()})
    struct = pyarrow.struct({"array": pyarrow.list_(pyarrow.int16()), "sampling_rate": "int32"})
    samples = pyarrow.array([{"array": list(range(450)), "sampling_rate": 16000}], struct)
    yield pyarrow.table({"audio": samples})


def arrow_seeds():
    from pyarrow import ipc

    for table in _tables():
        for new, compression in [(ipc.new_stream, None), (ipc.new_file, "lz4")]:
            options = ipc.IpcWriteOptions(compression=compression)
            with new(data := io.BytesIO(), table.schema, options=options) as writer:
                writer.write_table(table, 1)
            yield data.getvalue()


def parquet_seeds():
    import pyarrow.parquet

    plain = {"compression": "none", "use_dictionary": False}
    for table in _tables():
        for settings in ({}, plain, {"data_page_version": "2.0", "use_dictionary": False}):
            pyarrow.parquet.write_table(table, data := io.BytesIO(), **settings)
            yield data.getvalue()


def snappy_seeds():
    import pyarrow

    noise = np.random.default_rng(0).bytes(300)
    for data in (_WAV, noise * 3, bytes(70_000), b"abc" * 30 + noise):
        yield pyarrow.compress(data, "snappy", asbytes=True)


def parse_snappy(data):
    """Whatever featkit unpacks, pyarrow must unpack alike, from the bytes that featkit used."""
    import pyarrow

    size = read_varint(io.BytesIO(data[:5]))
    if not 0 < size < 2**22:
        return
    reader = SnappyReader.at_start(MemoryStore(data), 0, size)
    try:
        ours = bytes(reader.read(size // 2)) + bytes(reader.read(reader.remaining))
    except ValueError:
        return
    try:
        theirs = pyarrow.decompress(data[: reader._next_offset], size, "snappy", asbytes=True)
    except OSError:
        assert data[4] >= 16, "only a size of more than 32 bits is featkit's alone to take"
    else:
        assert ours == theirs
