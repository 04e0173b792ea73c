"""The benchmarks of manifests, shards and speed perturbation. Each yields rows of the table."""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np

from tests.bench.measure import (
    FEATKIT,
    Contestant,
    Row,
    at_most,
    check_same_bytes,
    faster,
    peak_megabytes,
    race,
)
from tests.support.kaldi import matrix_at
from tests.support.tolerance import assert_close, assert_like_sox

_OUT = ["--device=cpu", "out.ark", "out.scp"]
# lhotse's fastest way to store features without loss, with one thread in each of its processes.
_LHOTSE = """import sys, torch, lhotse
torch.set_num_threads(1)
if __name__ == "__main__":
    cuts = lhotse.load_manifest(sys.argv[1]).compute_and_store_features(
        lhotse.Fbank(), "feats", num_jobs=2, storage_type=lhotse.NumpyFilesWriter)
    cuts.to_file("cuts.jsonl.gz")
"""


def _files(wav_scp):
    return dict(line.split() for line in wav_scp.read_text().splitlines())


def _featkit(corpora, name, *arguments):
    return Contestant(corpora.folder / name, [FEATKIT, "fbank", *arguments, *_OUT])


def speed(corpora):
    wav_scp, of_sox = corpora.files(4, "wav"), corpora.folder / "sox.scp"
    with of_sox.open("w") as file:
        for key, path in _files(wav_scp).items():
            file.write(f"{key} {path}\n")
            file.writelines(f"sp{x}-{key} sox -D {path} -t wav - speed {x} |\n" for x in (0.9, 1.1))
    # On one core, since sox would otherwise work beside featkit's one thread.
    ours, theirs = (
        Contestant(
            corpora.folder / name,
            ["taskset", "-c", "0", FEATKIT, "fbank", "--jobs=1", *given, *_OUT],
        )
        for name, given in [("featkit", ["--speed=0.9,1,1.1", wav_scp]), ("sox", [of_sox])]
    )
    with race(3, ours, theirs):
        tables = ours.table(), theirs.table()
        assert tables[0].keys() == tables[1].keys()
        for key in list(tables[0])[:: max(1, len(tables[0]) // 200)]:
            assert_like_sox(*(matrix_at(*table[key].rsplit(":", 1)) for table in tables))
    work = f"`--speed 0.9,1,1.1`, {4 * corpora.scale:g} h of WAV, 1 job"
    yield faster(work, "a wav.scp of `sox -D` commands", ours.seconds, theirs.seconds, 5)


def lhotse_cuts(corpora):
    return [_lhotse_cuts(corpora, extension) for extension in ("wav", "flac")]


def _lhotse_cuts(corpora, extension):
    import lhotse

    recordings = map(lhotse.Recording.from_file, _files(corpora.files(20, extension)).values())
    cuts = lhotse.CutSet.from_cuts(recording.to_cut() for recording in recordings)
    hours = f"{20 * corpora.scale:g} h of {extension.upper()}"
    work = f"lhotse cuts to features and new cuts, {hours}, 2 jobs"
    seconds = race_with_lhotse(corpora, cuts)
    return faster(work, "`compute_and_store_features`, 2 jobs", *seconds, 10)


def race_with_lhotse(corpora, cuts):
    """The seconds in which featkit and lhotse each store the same features, and new cuts."""
    import lhotse

    cuts.to_file(manifest := corpora.folder / "cuts.jsonl.gz")
    (script := corpora.folder / "store.py").write_text(_LHOTSE)
    flags = "--preset=lhotse", "--jobs=2", "--write-cuts=cuts.jsonl.gz", manifest
    ours = _featkit(corpora, "featkit", *flags)
    theirs = Contestant(
        corpora.folder / "lhotse", [sys.executable, script, manifest], env={"OMP_NUM_THREADS": "1"}
    )
    with race(3, ours, theirs):
        table, stored = ours.table(), lhotse.load_manifest(theirs.folder / "cuts.jsonl.gz")
        assert set(stored.ids) == table.keys()
        for cut in list(stored)[:: max(1, len(stored) // 200)]:
            path = theirs.folder / cut.features.storage_path / cut.features.storage_key
            assert_close(matrix_at(*table[cut.id].rsplit(":", 1)), np.load(path))
    return ours.seconds, theirs.seconds


def _write_tar(path, files):
    with tarfile.open(path, "w") as archive:
        for key, name in files.items():
            (text := path.with_suffix(".txt")).write_text("SOME WORDS")
            archive.add(text, f"{key}.txt")
            archive.add(name, Path(name).name)


def shards(corpora):
    for extension in ("flac", "wav"):
        wav_scp = corpora.files(20, extension)
        _write_tar(shard := corpora.folder / "shard.tar", _files(wav_scp))
        ours = _featkit(corpora, "featkit", "--jobs=1", shard)
        theirs = _featkit(corpora, "listed", "--jobs=1", wav_scp)
        with race(1, ours, theirs):
            check_same_bytes(ours, theirs)
        # Both write the same, and the time for that varies by more than their difference.
        for contestant in (ours, theirs):
            contestant.commands = [[*contestant.commands[0][:-2], os.devnull]]
        with race(5, ours, theirs):
            pass
        shard.unlink()
        work = f"a tar shard, {20 * corpora.scale:g} h of {extension.upper()}, 1 job, to /dev/null"
        yield at_most(work, "the same files in a wav.scp", ours.seconds, theirs.seconds, 1.2)


def long_manifest(corpora):
    """Its memory should follow its keys, and neither its text nor its paths."""
    count, (path,) = int(10**6 * corpora.scale), _files(corpora.tiny_files(1)).values()
    (folder := corpora.folder / "manifests").mkdir()
    with open(folder / "wav.scp", "w") as scp, open(folder / "data.list", "w") as lines:
        for key in map("utt{:07d}".format, range(count)):
            scp.write(f"{key} {path}\n")
            lines.write(json.dumps({"key": key, "wav": path, "txt": f"{key} " * 50}) + "\n")
    ours, theirs = (
        peak_megabytes([FEATKIT, "fbank", *given, *_OUT], corpora.folder / "featkit")
        for given in (["--write-text=text", folder / "data.list"], [folder / "wav.scp"])
    )
    shutil.rmtree(folder)
    work = f"{count:,} lines of JSON with 550 bytes of text each, `--write-text`"
    sizes = f"{ours:.0f} MB", f"{theirs:.0f} MB", f"{ours / theirs:.2f} of the memory"
    yield Row(work, "a wav.scp of the same keys", *sizes, "", None)


BENCHMARKS = [speed, lhotse_cuts, shards, long_manifest]
