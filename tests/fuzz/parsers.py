"""Any bytes give a result or featkit's own error: `python -m tests.fuzz.parsers CORPUS [FLAGS]`.

An empty CORPUS is first filled with small files of every format. The flags are libFuzzer's, such
as -max_total_time=600.
"""

import contextlib
import os
import pickle
import resource
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(
    include=["featkit"], exclude=["featkit.native", "featkit.features"]
):
    import featkit
    from featkit.audio import packets, sphere, wav
    from featkit.streams.stores import Memory
    from featkit.tables import api

from tests.support.files import store, wav_bytes

NAMES = ["a.ark", "a.scp", "a.npy", "a.npz", "a.pkl", "a.htk", "a.json", "stream", "audio"]


def seeds():
    matrix = np.arange(27, dtype="f4").reshape(9, 3)
    table = {"m": matrix, "d": matrix[:2].astype("f8"), "v": matrix[0], "i": np.arange(3)}
    for output in ("a.ark", "ark,t:a.ark", "a.npz", "a.pkl"):
        yield output[-5:], Path(store(output, table)[-5:]).read_bytes()
    store("data.ark", table, "data.scp")
    for method in (2, 3, 5):
        featkit.convert("data.ark", "a.ark", compress=True, compression_method=method)
        yield from ((name, Path("a.ark").read_bytes()) for name in ("a.ark", "stream"))
    yield "a.scp", Path("data.scp").read_bytes() + b"r data.ark:2[1:3,0:1]\n"
    yield "a.npy", Path(store("a.npy", {"m": matrix})).read_bytes()
    np.savez_compressed("a.npz", m=matrix.T)
    yield "a.npz", Path("a.npz").read_bytes()
    yield from (
        ("a.pkl", pickle.dumps({"m": matrix, "l": [[1.0]]}, protocol)) for protocol in (0, 5)
    )
    yield "a.ark", b"k PKL" + pickle.dumps(matrix)
    store("htk:htk", {"m": matrix})
    yield "a.htk", Path("htk/m.htk").read_bytes()
    yield "a.json", b'{"mean_stat": [1], "var_stat": [2], "frame_num": 3}'
    yield "audio", wav_bytes(range(9))
    yield "audio", b"NIST_1A\n 64\nsample_rate -i 8000\nsample_count -i 2\nend_head\n".ljust(68)


def parse(data):
    name, data = NAMES[data[0] % len(NAMES)] if data else "a.ark", data[1:]
    if name == "audio":
        for parser in (
            lambda stored: wav.layout(stored, streamed=False),
            lambda stored: wav.plain_layout(memoryview(data)),
            lambda stored: sphere.layout(stored, "", streamed=False),
            packets.mp3_length,
            packets.check_ogg,
        ):
            with contextlib.suppress(featkit.FeatkitError):
                parser(Memory(data))
        return
    if name == "stream":
        name, (reading, writing) = "-", os.pipe()
        os.write(writing, data)
        os.close(writing)
        os.dup2(reading, 0)
        os.close(reading)
    else:
        Path(name).write_bytes(data)
    with contextlib.suppress(featkit.FeatkitError):
        table = dict(api.read(name))
        for key in table if name != "-" else ():
            if table[key].ndim:
                api.open_table(name).rows(key, 1, 3)


def main():
    corpus = Path(sys.argv[1]).resolve()
    corpus.mkdir(exist_ok=True)
    # The parsers of torch and kaldiio are not ours, and would only slow the run.
    sys.modules["torch"] = sys.modules["kaldiio"] = None
    os.chdir(tempfile.mkdtemp(dir=corpus.parent))
    for number, (name, data) in enumerate(seeds()):
        (corpus / f"seed{number}").write_bytes(bytes([NAMES.index(name)]) + data)
    # libFuzzer's own limit would count the memory of the process that started this one.
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    flags = ["-max_len=2048", "-timeout=5", "-rss_limit_mb=0", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], str(corpus), *flags, *sys.argv[2:]], parse)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
