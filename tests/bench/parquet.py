"""The benchmarks of x.parquet. Each yields rows of the table."""

import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np

import featkit
from tests.bench.measure import FEATKIT, Contestant, Row, faster, medians, peak_megabytes, race

_MOST_MEGABYTES = 500
_WHISPER = [FEATKIT, "fbank", "--preset=whisper", "--device=cpu", "--jobs=2"]
# The usual preparation for fine-tuning, with one thread in each process, soundfile in the place of
# torchcodec, and the column type that `datasets` writes fastest. It stops at its Arrow cache.
_MAP = """import io, sys, datasets, soundfile, torch, transformers
torch.set_num_threads(1)
extractor = transformers.WhisperFeatureExtractor()

def prepare(row):
    samples, rate = soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")
    return {"input_features": extractor(samples, sampling_rate=rate).input_features[0]}

if __name__ == "__main__":
    dataset = datasets.load_from_disk(sys.argv[1])
    dataset = dataset.cast_column("audio", datasets.Audio(decode=False))
    features = dataset.remove_columns("audio").features
    features["input_features"] = datasets.Array2D((80, 3000), "float32")
    dataset.map(
        prepare, num_proc=2, remove_columns="audio", features=features, cache_file_name="./x.arrow"
    )
"""


def _saved_dataset(corpora, copies):
    """So many times the same 10 h of FLAC, under other keys."""
    import datasets

    datasets.disable_progress_bars()
    paths = [Path(x) for x in corpora.files(10, "flac").read_text().split()[1::2]]
    audio = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    once = datasets.Dataset.from_dict({"audio": audio, "text": ["SOME WORDS"] * len(audio)})
    dataset = datasets.concatenate_datasets([once.cast_column("audio", datasets.Audio())] * copies)
    dataset = dataset.add_column("id", [f"utt{number:06d}" for number in range(len(dataset))])
    dataset.save_to_disk(folder := corpora.folder / f"saved-{copies}")
    return folder


def _check_same_features(parquet, cache_folder):
    import datasets

    files = map(str, sorted(cache_folder.glob("x_*.arrow")))
    theirs = datasets.concatenate_datasets(list(map(datasets.Dataset.from_file, files)))
    ours = featkit.open_table(parquet)
    assert list(ours) == theirs["id"][:]
    for row in theirs.select(range(0, len(theirs), 1 + len(theirs) // 200)).with_format("numpy"):
        np.testing.assert_allclose(ours[str(row["id"])].T, row["input_features"], atol=5e-3)


def whisper_to_parquet(corpora):
    saved = _saved_dataset(corpora, 1)
    (script := corpora.folder / "prepare.py").write_text(_MAP)
    ours = Contestant(corpora.folder / "featkit", [*_WHISPER, saved, "x.parquet"])
    env = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    theirs = Contestant(corpora.folder / "datasets", [sys.executable, script, saved], env=env)
    with race(3, ours, theirs):
        _check_same_features(ours.folder / "x.parquet", theirs.folder)
    shutil.rmtree(saved)
    work = f"Whisper features of {10 * corpora.scale:g} h of FLAC in a saved dataset, to Parquet"
    peer = "`map(num_proc=2)` with transformers' extractor"
    yield faster(work, peer, ours.seconds, theirs.seconds, 12)


def _with_discarded_output(folder):
    folder.mkdir()
    (folder / "x.parquet").symlink_to(os.devnull)


def parquet_memory(corpora):
    """The storage has no room for the features of 100 h beside their audio."""
    for copies, prepare in ((1, Path.mkdir), (10, _with_discarded_output)):
        saved = _saved_dataset(corpora, copies)
        command = [*_WHISPER, saved, "x.parquet"]
        peak = peak_megabytes(command, corpora.folder / "featkit", prepare=prepare)
        shutil.rmtree(saved)
        work = f"peak memory, Whisper features of {10 * copies * corpora.scale:g} h to Parquet"
        work += " (a link to /dev/null)" if copies > 1 else ""
        target = f"< {_MOST_MEGABYTES} MB", peak < _MOST_MEGABYTES
        yield Row(work, "", f"{peak:.0f} MB", "", "", *target)


def _write_with_pyarrow(name, table):
    """With the fastest settings that keep the checksums: no dictionary, statistics or codec."""
    import pyarrow.parquet

    writer, keys = None, list(table)
    settings = {"use_dictionary": False, "write_statistics": False, "compression": "none"}
    for first in range(0, len(keys), 32):
        matrices = [table[key] for key in keys[first : first + 32]]
        numbers = np.concatenate(matrices).ravel()
        frames = pyarrow.ListArray.from_arrays(np.arange(0, len(numbers) + 1, 80), numbers)
        feats = pyarrow.ListArray.from_arrays(np.cumsum([0, *map(len, matrices)]), frames)
        group = pyarrow.table({"key": keys[first : first + 32], "feats": feats})
        writer = writer or pyarrow.parquet.ParquetWriter(
            name, group.schema, write_page_checksum=True, **settings
        )
        writer.write_table(group)
    writer.close()


def _write_with_featkit(name, table):
    with featkit.write(name, no_sync=True) as out:
        for key, matrix in table.items():
            out[key] = matrix


def parquet_writer(corpora):
    """The measurement that pays for a writer of our own."""
    archive, output = corpora.folder / "whisper.ark", corpora.folder / "x.parquet"
    featkit.extract_fbank(corpora.files(2, "flac"), archive, preset="whisper")
    table = dict(featkit.read(archive))
    archive.unlink()

    def seconds_of(write):
        started = time.perf_counter()
        write(output, table)
        seconds = time.perf_counter() - started
        assert list(featkit.open_table(output)) == list(table)
        output.unlink()
        return seconds

    timers = [lambda: seconds_of(_write_with_featkit), lambda: seconds_of(_write_with_pyarrow)]
    work = f"`featkit.write` of {len(table)} Whisper matrices to Parquet"
    yield faster(work, "pyarrow's `ParquetWriter`", *medians(timers, 3), None)


BENCHMARKS = [whisper_to_parquet, parquet_memory, parquet_writer]
