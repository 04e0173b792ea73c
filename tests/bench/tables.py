"""The benchmarks of reading, `convert` and `slice`. Each yields rows of the table."""

import filecmp
import random
import shutil
import sys

import kaldi_native_io
import kaldiio
import numpy as np

import featkit
from tests.bench.measure import (
    FEATKIT,
    Contestant,
    Row,
    at_most,
    faster,
    interleaved,
    peak_megabytes,
    race,
    smaller,
)
from tests.support.kaldi import kaldi_program

ENCODINGS = {"plain": None, "CM": 2, "CM2": 3, "CM3": 5, "text": None}


def _features(corpora, hours):
    folder = corpora.folder / "features"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    featkit.extract_fbank(corpora.files(hours, "wav"), folder / "plain.ark", device="cpu")
    return folder


def _readers(ark, scp, keys):
    """Each library's way to read everything in order, and to read `keys` through the index."""

    def picking(open_table):
        table = open_table()
        return (table[key] for key in keys)

    return {
        "in order": {
            "featkit": lambda: (matrix for _, matrix in featkit.read(ark)),
            "kaldiio": lambda: (matrix for _, matrix in kaldiio.load_ark(ark)),
            "kaldi-native-io": lambda: (
                matrix for _, matrix in kaldi_native_io.SequentialFloatMatrixReader(f"ark:{ark}")
            ),
        },
        "at random": {
            "featkit": lambda: picking(lambda: featkit.open_table(scp)),
            "kaldiio": lambda: picking(lambda: kaldiio.load_scp(scp)),
            "kaldi-native-io": lambda: picking(
                lambda: kaldi_native_io.RandomAccessFloatMatrixReader(f"scp:{scp}")
            ),
        },
    }


def reading(corpora):
    folder = _features(corpora, 2)
    every = list(featkit.open_table(folder / "plain.ark"))
    for name, method in ENCODINGS.items():
        # Text is a hundred times slower for everyone.
        keys = every[: max(1, len(every) // 40)] if name == "text" else every
        (folder / "keys").write_text("\n".join(keys))
        ark, scp = str(folder / "a.ark"), str(folder / "a.scp")
        form = {"compress": bool(method), "compression_method": method or 1}
        featkit.convert(
            folder / "plain.ark", ark, scp, keys=folder / "keys", binary=name != "text", **form
        )
        for order, readers in _readers(ark, scp, random.Random(0).sample(keys, len(keys))).items():
            for ours, *others in zip(*(read() for read in readers.values()), strict=True):
                for theirs in others:
                    assert abs(ours - theirs).max() < 1e-5
            runs = [lambda read=read: sum(map(len, read())) for read in readers.values()]
            seconds = dict(
                zip(readers, interleaved(runs, 3 if name == "text" else 9, 1), strict=True)
            )
            ours = seconds.pop("featkit")
            best = min(seconds, key=seconds.get)
            yield faster(f"{len(keys)} {name} matrices {order}", best, ours, seconds[best], 1)
    shutil.rmtree(folder)


def compressing(corpora):
    source = _features(corpora, 10) / "plain.ark"
    arguments = "--compress=true", f"ark:{source}", "ark:out.ark"
    ours = Contestant(corpora.folder / "featkit", [FEATKIT, "convert", *arguments])
    theirs = Contestant(corpora.folder / "kaldi", [kaldi_program("copy-feats"), *arguments])
    with race(3, ours, theirs):
        assert filecmp.cmp(ours.folder / "out.ark", theirs.folder / "out.ark", shallow=False)
    work = f"`convert --compress`, {10 * corpora.scale:g} h"
    yield faster(work, "`copy-feats --compress=true`", ours.seconds, theirs.seconds, 2)
    shutil.rmtree(source.parent)


def slicing(corpora):
    seconds, rng = 36000 * corpora.scale, random.Random(0)
    ark, segments = corpora.folder / "long.ark", corpora.folder / "segments"
    with featkit.write(ark) as out:
        out["long"] = np.resize(featkit.fbank(corpora.speech), (int(seconds * 100), 80))
    starts = [rng.uniform(0, seconds - 5) for _ in range(1000)]
    segments.write_text("".join(f"utt{i} long {t:.2f} {t + 3:.2f}\n" for i, t in enumerate(starts)))
    peak = peak_megabytes([FEATKIT, "slice", ark, segments, "out.ark"], corpora.folder / "featkit")
    work = f"peak memory, `slice` of 1,000 segments from one {seconds / 3600:g} h matrix"
    yield Row(work, "", f"{peak:.0f} MB", "", "", "< 200 MB", peak < 200)
    ark.unlink()


def opening(corpora):
    scp, count = corpora.folder / "large.scp", int(1e6 * corpora.scale)
    line = "speaker{0:04d}-utterance{1:07d} /data/corpus/fbank/raw_fbank_train.{2}.ark:{3}\n"
    scp.write_text(
        "".join(line.format(i // 500, i, i // 20000, i % 20000 * 384017) for i in range(count))
    )
    ours, theirs = (
        [sys.executable, "-c", f"import {name}; assert len({name}.{call}('{scp}')) == {count}"]
        for name, call in [("featkit", "open_table"), ("kaldiio", "load_scp")]
    )
    runs = Contestant(corpora.folder / "featkit", ours), Contestant(corpora.folder / "peer", theirs)
    with race(7, *runs):
        work = f"opening an scp of {count:,} lines"
        yield at_most(work, "kaldiio's `load_scp`", runs[0].seconds, runs[1].seconds, 1)
    small, large = (
        peak_megabytes(command, corpora.folder / "featkit") for command in (ours, theirs)
    )
    yield smaller("the same, peak memory", "the same", small, large, 1)
    scp.unlink()


BENCHMARKS = [reading, compressing, slicing, opening]
