"""The benchmarks of lhotse's stored features, beside lhotse's own reading of them."""

import shutil
import sys

import numpy as np

import featkit
from tests.bench.measure import FEATKIT, Contestant, Row, faster, interleaved, peak_megabytes, race

# How a user of lhotse would get its features into a Kaldi archive.
_CONVERT = """
import sys, kaldi_native_io, lhotse
with kaldi_native_io.FloatMatrixWriter("ark,scp:out.ark,out.scp") as out:
    for cut in lhotse.load_manifest_lazy(sys.argv[1]):
        out.write(cut.id, cut.load_features())
"""


def _stored_cuts(corpora, hours):
    """A manifest as icefall's recipes leave it: 80 bins, in lilcom's chunky storage."""
    import lhotse

    folder = corpora.folder / "lhotse"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    audio, own_cuts = corpora.files(hours, "wav"), folder / "own.jsonl"
    featkit.extract_fbank(audio, folder / "a.ark", preset="lhotse", write_cuts=own_cuts)
    with lhotse.LilcomChunkyWriter(folder / "feats") as writer:
        cuts = lhotse.CutSet.from_file(own_cuts).copy_feats(writer).to_eager()
    cuts.to_file(folder / "cuts.jsonl.gz")
    return folder / "cuts.jsonl.gz"


def lhotse_features(corpora):
    import lhotse

    manifest, hours = _stored_cuts(corpora, 10), f"{10 * corpora.scale:g} h"
    windows = manifest.with_name("windows.jsonl.gz")
    lhotse.load_manifest(manifest).cut_into_windows(3).filter(_has_frames).to_file(windows)
    for name, what in (manifest, "whole cuts"), (windows, "windows of 3 s"):
        readers = (
            lambda name=name: (matrix for _, matrix in featkit.read(name)),
            lambda name=name: (cut.load_features() for cut in lhotse.load_manifest_lazy(name)),
        )
        assert all(map(np.array_equal, *(read() for read in readers)))
        ours, theirs = interleaved([lambda x=x: sum(map(len, x())) for x in readers], 3, 1)
        yield faster(f"reading {hours} of lilcom, {what}", "`load_features`", ours, theirs, None)

    command = [FEATKIT, "convert", manifest, "out.ark", "out.scp"]
    ours = Contestant(corpora.folder / "featkit", command)
    theirs = Contestant(corpora.folder / "peer", [sys.executable, "-c", _CONVERT, manifest])
    with race(3, ours, theirs):
        assert (ours.folder / "out.scp").read_text() == (theirs.folder / "out.scp").read_text()
    work = f"`convert`, {hours} of lilcom to an archive"
    yield faster(work, "lhotse and kaldi-native-io", ours.seconds, theirs.seconds, 1)
    peak = peak_megabytes(command, corpora.folder / "featkit")
    yield Row("the same, peak memory", "", f"{peak:.0f} MB", "", "", "< 500 MB", peak < 500)
    shutil.rmtree(manifest.parent)


def _has_frames(cut):
    return cut.duration > 0.1


BENCHMARKS = [lhotse_features]
