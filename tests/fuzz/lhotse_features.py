"""Seeds and checks for lilcom's pieces, and for the cuts that point to stored features."""

import functools
import json

import numpy as np

import featkit
import featkit._tables.lhotse.catalog  # now, since the fuzzer sees into no module that loads later
from tests.fuzz.tables import _read_every_way
from tests.support.files import write

_MATRIX = np.sin(np.arange(1560, dtype="f4")).reshape(520, 3)


def _cut(key, frames, storage_type, storage_path, storage_key):
    features = {"type": "kaldi-fbank", "num_frames": frames, "num_features": 3, "start": 0}
    features |= {"frame_shift": 0.01, "sampling_rate": 16000, "duration": frames / 100}
    features |= {"storage_type": storage_type, "storage_path": storage_path}
    features["storage_key"] = storage_key
    supervisions = [{"start": 0, "duration": 0.1, "text": "a b", "speaker": "s"}]
    cut = {"id": key, "start": 0, "duration": frames / 100, "type": "MonoCut"}
    return cut | {"supervisions": supervisions, "features": features}


def _compressed(matrix):
    import lilcom  # Not at the top, so that the other targets need no extra.

    return lilcom.compress(matrix, -5)


@functools.cache
def _first_piece():
    return _compressed(np.zeros((500, 3)))


def lilcom_seeds():
    yield from map(_compressed, (_MATRIX[:20], np.zeros((20, 3)), _MATRIX[:20] * 1e6, _MATRIX[0]))


def parse_lilcom(data):
    """The data is a file, and the last piece of an archive. What is read must be lilcom's own."""
    import lilcom

    first = _first_piece()
    write("a.llc", data)
    write("a.lca", first + data)
    cuts = [
        _cut("file", 20, "lilcom_files", ".", "a.llc"),
        _cut("archive", 520, "lilcom_chunky", "a.lca", f"0,{len(first)},{len(data)}"),
    ]
    table = featkit.open_table(write("cuts.json", json.dumps(cuts)))
    np.testing.assert_array_equal(table["file"][:19], lilcom.decompress(data)[:19])
    np.testing.assert_array_equal(table["archive"][500:], table["file"])


def cut_seeds():
    pieces = _compressed(_MATRIX[:500]), _compressed(_MATRIX[500:])
    write("a.lca", b"".join(pieces))
    np.save("a.npy", _MATRIX[:9])
    long = _cut("long", 520, "lilcom_chunky", "a.lca", f"0,{len(pieces[0])},{len(pieces[1])}")
    short = _cut("short", 9, "numpy_files", ".", "a.npy")
    padding = {"id": "p", "duration": 0.1, "feat_value": -23, "num_frames": 10, "num_features": 3}
    padding |= {"frame_shift": 0.01, "sampling_rate": 16000}
    first = {"cut": short, "type": "MonoCut", "offset": 0}
    padded = [first, {"cut": padding, "type": "PaddingCut", "offset": 0.09}]
    mixed = [first, {"cut": long, "type": "MonoCut", "offset": 0.02, "snr": 10}]
    mixes = ({"id": "mix", "tracks": tracks, "type": "MixedCut"} for tracks in (padded, mixed))
    for record in (long | {"start": 4.9, "duration": 0.2}, short["features"], *mixes):
        yield json.dumps(record).encode()


def parse_cuts(data):
    _read_every_way(write("cuts.jsonl", data))
