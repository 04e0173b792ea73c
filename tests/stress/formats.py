"""A small job for each format of input, and what another reader makes of its file."""

import csv
import gzip
import io
import json
import os
import pickle
import re
import struct
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

import featkit
from tests.support.corpora import json_lines, tar_bytes
from tests.support.encoding import decoded_by_pyav, encode
from tests.support.files import store, wav_bytes, write

RATE = 16000
_LIST_OF_CLIPS = 4


class Case(NamedTuple):
    """`make` writes a sound input of the speech that it is given, in the current folder."""

    file: str  # the one that is harmed
    make: Callable
    run: Callable  # with the job's keywords; it writes out.ark
    # Each gives what is right for the file as it now is. A format that has checks needs none.
    readers: tuple = ()
    warning: str = ""  # the one that tells of other output, as a pattern


def _fbank(audio, **more):
    return lambda **flags: featkit.extract_fbank(audio, "out.ark", device="cpu", **more, **flags)


def _convert(source):
    return lambda **flags: featkit.convert(source, "out.ark", compress=False, **flags)


def _features(samples, rate=RATE, start=0, end=None):
    """Of floats within ±1, with a column for each channel."""
    stop = None if end in (None, -1) else int(end * rate + 0.5)
    return featkit.fbank(samples[int(start * rate + 0.5) : stop, 0], rate, sample_scale=32768)


def _soundfile(file):
    return soundfile.read(file, dtype="float32", always_2d=True)


def _pyav(name):
    import av

    with av.open(name) as container:
        rate = container.streams.audio[0].rate
    return decoded_by_pyav(name), rate


def _clips(speech):
    return {f"utt{n}": x for n, x in enumerate(np.array_split(speech, _LIST_OF_CLIPS))}


# Audio: one recording, cut into seconds, the last of which runs to its end.


def _recording(name, save, *decoders):
    def make(speech):
        save(name, speech)
        last = len(speech) // RATE - 1
        write(
            "segments",
            "".join(f"{n} rec {n} {n + 1 if n < last else -1}\n" for n in range(last + 1)),
        )

    def reader(decode):
        def read():
            audio, rows = decode(name), map(str.split, Path("segments").read_text().splitlines())
            return {key: _features(*audio, float(a), float(b)) for key, _, a, b in rows}

        return read

    return Case(name, make, _fbank(name, segments="segments"), tuple(map(reader, decoders)))


def _by_libsndfile(**form):
    return lambda name, speech: soundfile.write(name, speech, RATE, **form)


AUDIO = {
    "WAV": _recording("rec.wav", _by_libsndfile(), _soundfile, _pyav),
    "WAV in floats": _recording(
        "rec.wav", lambda x, y: soundfile.write(x, y / 32768, RATE, "FLOAT"), _soundfile, _pyav
    ),
    "SPHERE": _recording("rec.sph", _by_libsndfile(format="NIST"), _soundfile, _pyav)._replace(
        warning="bytes follow the samples"
    ),
    "AIFF": _recording("rec.aiff", _by_libsndfile(), _soundfile, _pyav),
    "FLAC": _recording("rec.flac", _by_libsndfile()),
    "Ogg Vorbis": _recording("rec.ogg", lambda x, y: _vorbis(x, y)),
    "Ogg Opus": _recording("rec.opus", encode),
    "MP3": _recording("rec.mp3", encode, _soundfile, _pyav),
    "M4A": _recording("rec.m4a", encode, _pyav),
    "WebM": _recording("rec.webm", encode, _pyav)._replace(warning="its timestamps skip"),
}


def _vorbis(name, speech):
    with soundfile.SoundFile(name, "w", RATE, 1) as file:
        for first in range(0, len(speech), RATE):  # libsndfile overruns its stack on long blocks.
            file.write(speech[first : first + RATE])


# Lists and manifests: half a second of each of a few files.


def _listed(name, text, *readers, **more):
    def make(speech):
        for key, samples in _clips(speech).items():
            write(f"{key}.wav", wav_bytes(samples))
        write("wav.scp", "".join(f"{key} {key}.wav\n" for key in _clips(speech)))
        write(name, text(list(_clips(speech))))

    def reader(rows):
        def read():
            found = rows(Path(name).read_bytes().decode(errors="surrogateescape"))
            return {
                key: _features(*_soundfile(os.fsencode(path)), *times)
                for key, path, *times in found
            }

        return read

    return Case(
        name, make, _fbank("wav.scp" if more else name, **more), tuple(map(reader, readers))
    )


def _lines(text):
    return [line.strip(" \t\f\v") for line in re.split("[\r\n]", text) if line.strip(" \t\f\v")]


def _words(text, most=0):
    return [re.split("[ \t\f\v]+", line, maxsplit=most) for line in _lines(text)]


def _wenet(keys):
    return json_lines({"key": x, "wav": f"{x}.wav", "start": 0.125, "end": 0.625} for x in keys)


def _cuts(keys):
    def cut(key):
        source = {"type": "file", "channels": [0], "source": f"{key}.wav"}
        recording = {"id": key, "sources": [source], "sampling_rate": RATE}
        return {
            "id": key,
            "start": 0.125,
            "duration": 0.5,
            "recording": recording,
            "type": "MonoCut",
        }

    return json_lines(map(cut, keys))


def _read_cuts(text):
    for cut in map(json.loads, _lines(text)):
        start = int(cut["start"] * RATE + 0.5) / RATE
        yield cut["id"], cut["recording"]["sources"][0]["source"], start, start + cut["duration"]


def _read_record(record):
    """Any name may have been damaged into one that means nothing."""
    record = {str(name).strip().lower(): value for name, value in record.items()}
    key = record.get("key", record.get("id"))
    start, end = (record.get(name) for name in ("start", "end"))
    start, end = float(start or 0), None if end in (None, "") else float(end)
    stem = os.path.splitext(record["wav"])[0]
    return (
        key or (f"{stem}-{round(1000 * start):09d}" if start else stem),
        record["wav"],
        start,
        end,
    )


LISTS = {
    "wav.scp": _listed(
        "list.scp",
        lambda keys: "".join(f"{x} {x}.wav\n" for x in keys),
        lambda text: _words(text, 1),
    ),
    "segments": _listed(
        "segments",
        lambda keys: "".join(f"{x}-1 {x} 0.125 0.625\n" for x in keys),
        lambda text: [(key, f"{x}.wav", float(a), float(b)) for key, x, a, b, *_ in _words(text)],
        segments="segments",
    ),
    "JSON lines": _listed(
        "data.list", _wenet, lambda text: [_read_record(json.loads(x)) for x in _lines(text)]
    ),
    "lhotse cuts": _listed("cuts.jsonl", _cuts, _read_cuts),
    "gzipped cuts": _listed(
        "cuts.jsonl.gz", lambda keys: gzip.compress(_cuts(keys).encode(), mtime=0)
    ),
    "CSV": _listed(
        "train.csv",
        lambda keys: "id,wav,start,end\n" + "".join(f"{x},{x}.wav,0.125,0.625\n" for x in keys),
        lambda text: map(_read_record, csv.DictReader(_lines(text), skipinitialspace=True)),
    ),
}


# Files that hold many recordings.


def _members(speech):
    return {f"{key}.wav": wav_bytes(samples) for key, samples in _clips(speech).items()}


def _read_tar():
    with tarfile.open("x.tar", ignore_zeros=True) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    return {
        os.path.splitext(name)[0]: _features(*_soundfile(io.BytesIO(data)))
        for name, data in files.items()
    }


def _write_parquet(speech, **settings):
    import pyarrow.parquet

    audio = [{"bytes": data, "path": name} for name, data in _members(speech).items()]
    pyarrow.parquet.write_table(
        pyarrow.table({"audio": audio}), "x.parquet", row_group_size=2, **settings
    )


def _read_parquet():
    import pyarrow.parquet

    audio = pyarrow.parquet.read_table("x.parquet")["audio"].to_pylist()
    keys = [re.sub(r"\s+", "_", os.path.splitext(os.path.basename(x["path"]))[0]) for x in audio]
    return {
        key: _features(*_soundfile(io.BytesIO(x["bytes"])))
        for key, x in zip(keys, audio, strict=True)
    }


def _read_wav_archive():
    data, table = Path("wav.ark").read_bytes(), {}
    while data:
        key, _, data = data.lstrip().partition(b" ")
        size = 8 + int.from_bytes(data[4:8], "little")
        table[key.decode(errors="surrogateescape")] = _features(
            *_soundfile(io.BytesIO(data[:size]))
        )
        data = data[size:]
    return table


SHARDS = {
    "tar": Case(
        "x.tar", lambda x: write("x.tar", tar_bytes(_members(x))), _fbank("x.tar"), (_read_tar,)
    ),
    "gzipped tar": Case(
        "x.tgz",
        lambda x: write("x.tgz", gzip.compress(tar_bytes(_members(x)), 1, mtime=0)),
        _fbank("x.tgz"),
    ),
    "Parquet": Case("x.parquet", _write_parquet, _fbank("x.parquet"), (_read_parquet,)),
    "archive of audio": Case(
        "wav.ark",
        lambda x: write(
            "wav.ark", b"".join(b"%s %s" % (k[:-4].encode(), x) for k, x in _members(x).items())
        ),
        _fbank("wav.ark"),
        (_read_wav_archive,),
    ),
}


# Stored features.


def _table(speech):
    return {key: featkit.fbank(samples) for key, samples in _clips(speech).items()}


def _stored(file, *readers, output=None, source=None, **flags):
    def make(speech):
        store("plain.ark", _table(speech))
        featkit.convert(
            "plain.ark",
            output or file,
            "x.scp" if file.endswith((".ark", ".scp")) else None,
            **flags,
        )

    return Case(file, make, _convert(source or output or file), readers)


def _read_archive():
    """kaldiio's own loaders take only keys in UTF-8."""
    from kaldiio.matio import read_kaldi

    table = {}
    with open("x.ark", "rb") as file:
        while key := b"".join(iter(lambda: file.read(1).strip(b" "), b"")):
            table[key.strip().decode(errors="surrogateescape")] = read_kaldi(file)
    return table


def _read_scp():
    import kaldiio

    text = Path("x.scp").read_bytes().decode(errors="surrogateescape")
    return {key: kaldiio.load_mat(place) for key, place in _words(text, 1)}


def _read_text_archive():
    text = Path("x.ark").read_bytes().decode(errors="surrogateescape")
    entries = re.findall(r"([^\0- ]+) +\[([^]]*)\]", text)
    return {key: np.array([x.split() for x in _lines(rows)], np.float32) for key, rows in entries}


def _read_folder(extension, load):
    return lambda: {x.stem: load(x) for x in sorted(Path("folder").glob(f"*.{extension}"))}


def _load_htk(path):
    frames, _, width, _ = struct.unpack_from(">iihh", data := path.read_bytes())
    return np.frombuffer(data, ">f4", frames * width // 4, 12).reshape(frames, -1)


def _pack(file):
    def make(speech):
        store("plain.ark", table := _table(speech))
        write("text", "".join(f"{key} words of {key}\n" for key in table))
        write("labels", "".join(f"{key} speaker{n % 2}\n" for n, key in enumerate(table)))
        featkit.pack("plain.ark", "pack", text="text", labels="labels")

    def run(progress, jobs):
        """As training sees it. Labels and words are stored as rows of their own."""
        from featkit.training import FeatureDataset

        dataset, table = FeatureDataset("pack"), {}
        for number in range(len(dataset)):
            progress(number, None)
            key = (item := dataset[number])["key"]
            table[key] = item["feats"]
            table[f"{key}-ids"] = np.float32(
                [[item["label"], *item["word_ids"], *item["text"].encode()]]
            )
        store("out.ark", table)

    return Case(f"pack/{file}", make, run)


def _resumed(file):
    """The parts of an earlier run, which are an input to the next."""

    def make(speech):
        LISTS["wav.scp"].make(speech)
        featkit.extract_fbank("wav.scp", "p.JOB.ark", "p.scp", parts=2, device="cpu")

    def run(**flags):
        featkit.extract_fbank(
            "wav.scp", "p.JOB.ark", "p.scp", parts=2, device="cpu", jobs=min(3, flags["jobs"])
        )
        featkit.convert("p.scp", "out.ark", progress=flags["progress"])

    return Case(file, make, run)


TABLES = {
    "archive": _stored("x.ark", _read_archive),
    "compressed archive": _stored("x.ark", _read_archive, compress=True),
    "text archive": _stored("x.ark", _read_text_archive, binary=False),
    "archive behind an scp": _stored("x.ark", _read_scp, source="x.scp"),
    "scp": _stored("x.scp", _read_scp, output="x.ark", source="x.scp"),
    ".npy": _stored("folder/utt1.npy", _read_folder("npy", np.load), output="npy:folder"),
    ".npz": _stored("x.npz"),
    "HTK": _stored("folder/utt1.htk", _read_folder("htk", _load_htk), output="htk:folder"),
    "pickle": _stored("x.pkl", lambda: pickle.loads(Path("x.pkl").read_bytes())),
    ".pt": _stored("x.pt"),
    "a pack's shard": _pack("shard-000000.tar"),
    "a pack's manifest": _pack("manifest.json"),
    "a pack's records": _pack("manifest.records"),
    "a pack's vocabulary": _pack("vocab.txt"),
    "a part's record": _resumed(".featkit/p.1.record"),
    "a part's archive": _resumed("p.1.ark"),
}
CASES = AUDIO | LISTS | SHARDS | TABLES
