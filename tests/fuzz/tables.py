"""Seeds and checks for the parsers of feature tables."""

import contextlib
import json
import os
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np

import featkit
from featkit._io.cursor import ByteCursor
from featkit._io.stores import MemoryStore
from featkit._tables import pack_format
from featkit._tables.formats import htk, pickles
from featkit.training import FeatureDataset
from tests.support.files import ROOT, store, write

_MATRIX = np.arange(27, dtype="f4").reshape(9, 3)
_TABLE = {"m": _MATRIX, "d": _MATRIX[:2].astype("f8"), "v": _MATRIX[0], "i": np.arange(3)}


def _written(output, table=_TABLE):
    return Path(store(output, table).rpartition(":")[2]).read_bytes()


def _facts(array):
    return array.dtype, array.shape, array.tobytes()


def _read_every_way(name):
    """In order, by key, and a range of rows, which must all agree."""
    arrays, table = dict(featkit.read(name)), featkit.open_table(name)
    for key, array in arrays.items():
        assert _facts(table[key]) == _facts(array) and table.shape(key) == array.shape
        if array.ndim:
            assert _facts(table.rows(key, 1, 3)) == _facts(array[1:3])


def _outcome(name):
    with contextlib.suppress(featkit.FeatkitError):
        return [(key, _facts(array)) for key, array in featkit.read(name)]


def ark_seeds():
    yield from map(_written, ("ark,t:a.ark", "data.ark"))
    for method in (2, 3, 5):
        featkit.convert("data.ark", "a.ark", compress=True, compression_method=method, jobs=1)
        yield Path("a.ark").read_bytes()
    yield b"k PKL" + pickle.dumps(_MATRIX)
    array = _written("a.npy", {"m": _MATRIX})
    yield b"k NPY\1" + bytes([len(array)]) + array


def parse_ark(data):
    """A file and a stream must give the same, or both be refused."""
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    os.dup2(reading, 0)
    os.close(reading)
    write("a.ark", data)
    assert _outcome("ark:-") == _outcome("ark:a.ark")
    _read_every_way("a.ark")


def scp_seeds():
    for output, index in (("b.ark", "b.scp"), ("ark,t:t.ark", "t.scp"), ("npy:n", "n.scp")):
        store(output, _TABLE, index)
        yield Path(index).read_bytes()
    yield b"\xef\xbb\xbfr b.ark:2[1:3,0:1]\r\n\ns\tt.ark:2[:,1:2]\nt n/v.npy[0:4]"


def parse_scp(data):
    _read_every_way(write("a.scp", data))


def numpy_seeds():
    yield _written("a.npz")
    yield from (_written("a.npy", {"m": array}) for array in _TABLE.values())
    np.savez_compressed("a.npz", m=_MATRIX.T)
    np.save("a.npy", {"m": _MATRIX})
    yield from (Path(name).read_bytes() for name in ("a.npz", "a.npy"))


def parse_numpy(data):
    _read_every_way(write("a.npy", data))  # The content tells the format.


def pickle_seeds():
    yield _written("a.pkl")
    yield from (path.read_bytes() for path in sorted(ROOT.glob("tests/data/*.pkl")))
    for protocol in (0, 2, 5):
        yield pickle.dumps({"m": _MATRIX.T, "l": [[1.0]], 3: np.int8(1)}, protocol)
        yield pickle.dumps(([{"id": 1, "label": _MATRIX[0]}], {"a": 0}), protocol)


def parse_pickle(data):
    with contextlib.suppress(featkit.FeatkitError):
        pickles.read_plain(ByteCursor(MemoryStore(data)), trust=False)
    _read_every_way(write("a.pkl", data))


def htk_json_seeds():
    store("htk:htk", {"m": _MATRIX})
    yield Path("htk/m.htk").read_bytes()
    yield htk.HEADER.pack(6, 100000, 2, 0o12011) + struct.pack(">ffhhh", 2, 1, 3, 4, 0)
    yield struct.pack(">i", 13) + bytes(52)
    yield b'{"mean_stat": [1], "var_stat": [2], "frame_num": 3}'
    yield b"<Nnet> <Splice> 1 1 [ 0 ] <AddShift> 1 1 <LearnRateCoef> 0 [ 1 ] <Rescale> 1 1 [ 2 ]"


def parse_htk_json(data):
    with contextlib.suppress(featkit.FeatkitError):
        htk.read_sphinx(ByteCursor(MemoryStore(data))).whole()
    _read_every_way(write("a.htk", data))


_PACK_FILES = (
    pack_format.PACK_MANIFEST,
    pack_format.PACK_RECORDS,
    pack_format.PACK_VOCABULARY,
    pack_format.shard_name(0),
)


def pack_seeds():
    store("m.ark", {"m": _MATRIX})
    featkit.pack("m.ark", "pack", text=write("text", "m a b\n"), labels="text", jobs=1)
    for number, name in enumerate(_PACK_FILES):
        yield bytes([number]) + Path("pack", name).read_bytes()
    fields = json.loads(Path("pack", pack_format.PACK_MANIFEST).read_bytes())
    del fields["crc32"]
    yield b"\0" + json.dumps(fields | {"version": 1}).encode()


def parse_pack(data):
    """The first byte chooses the file that the rest replaces."""
    name = _PACK_FILES[sum(data[:1]) % len(_PACK_FILES)]
    files = {name: data[1:]}
    if name == pack_format.PACK_RECORDS:  # Without its checksum, no line would ever be parsed.
        fields = json.loads(Path("pack", pack_format.PACK_MANIFEST).read_bytes())
        del fields["crc32"]
        fields |= {"records": data.count(b"\n", 1), "records_crc32": zlib.crc32(data[1:])}
        files[pack_format.PACK_MANIFEST] = pack_format.encode_manifest(fields)
    original = {file: Path("pack", file).read_bytes() for file in files}
    try:
        for file, contents in files.items():
            write(f"pack/{file}", contents)
        featkit.inspect("pack")
        dataset = FeatureDataset("pack")
        for item, _ in zip(dataset, dataset.frames, strict=True):
            assert name == pack_format.PACK_RECORDS or _facts(item["feats"]) == _facts(_MATRIX)
    finally:
        for file, contents in original.items():
            write(f"pack/{file}", contents)
