"""The benchmarks of one very long utterance. Each yields rows of the table."""

import contextlib
import json
import os
import shutil

import numpy as np
import soundfile

import featkit
from tests.bench.corpora import RATE
from tests.bench.directories import with_text
from tests.bench.measure import FEATKIT, Contestant, Row, Weighed, check_same_bytes, faster, race

KEY = "long00"

# For each command: the form, its line of shell, and its output. A name that starts with ../ is kept
# for later lines.
FORMS = {
    "fbank": [
        ("from WAV", "featkit fbank ../wav.scp ../feats.ark", "../feats.ark"),
        ("from FLAC", "featkit fbank ../flac.scp out.ark", "out.ark"),
        ("from a command", "featkit fbank ../command.scp out.ark", "out.ark"),
        ("`--compress`", "featkit fbank --compress ../wav.scp ../small.ark", "../small.ark"),
        ("`--subtract-mean`", "featkit fbank --subtract-mean ../wav.scp out.ark", "out.ark"),
        ("to a pipe", "featkit fbank ../wav.scp - | cat > out.ark", "out.ark"),
        ("to npy:DIR", "featkit fbank ../wav.scp npy:out", "out"),
        ("to x.npz", "featkit fbank ../wav.scp out.npz", "out.npz"),
        ("`--data-dir --compress`", "featkit fbank --data-dir data --compress", "data/feats.scp"),
    ],
    "mfcc": [("", "featkit mfcc ../wav.scp out.ark", "out.ark")],
    "cmvn": [("", "featkit cmvn ../feats.ark ../cmvn", "../cmvn")],
    "slice": [("", "featkit slice --snip-edges=false ../feats.ark ../all out.ark", "out.ark")],
    "inspect": [
        ("of audio", "featkit inspect --json ../wav.scp > out", "out"),
        ("of features", "featkit inspect --json ../feats.ark > out", "out"),
        ("with KEY", f"featkit inspect ../feats.ark {KEY} > out", "out"),
        (
            "`--against`",
            "cp ../feats.ark b.ark; featkit inspect --json ../feats.ark --against b.ark > out",
            "out",
        ),
    ],
    "pack": [("", "featkit pack ../feats.ark ../pack", "../pack")],
    "convert": [
        ("from a pack", "featkit convert ../pack out.ark; rm -r ../pack", "out.ark"),
        ("`--cmvn`", "featkit convert --cmvn ../cmvn ../feats.ark out.ark", "out.ark"),
        ("`--compress`", "featkit convert --compress ../feats.ark out.ark", "out.ark"),
        ("decompressing", "featkit convert --compress=false ../small.ark out.ark", "out.ark"),
        ("from standard input", "cat ../feats.ark | featkit convert - out.ark", "out.ark"),
    ],
}


@contextlib.contextmanager
def _recording(corpora):
    """A folder with wav.scp, flac.scp and command.scp, and the WAV file that all three hold."""
    wav, folder = corpora.recording(10)[0].with_name(f"{KEY}.wav"), corpora.folder / "long"
    folder.mkdir()
    with soundfile.SoundFile(folder / "long.flac", "w", RATE, 1) as flac:
        for block in soundfile.blocks(wav, 2**20, dtype="int16"):
            flac.write(block)
    for name, audio in [("wav", wav), ("flac", folder / "long.flac"), ("command", f"cat {wav} |")]:
        (folder / f"{name}.scp").write_text(f"{KEY} {audio}\n")
    yield folder, wav
    shutil.rmtree(folder)


def _frames(wav):
    return (soundfile.info(wav).frames - 400) // 160 + 1


def _check_whole(command, output, wav):
    frames = _frames(wav)
    if command == "cmvn":
        assert featkit.load(output)[0, -1] == frames
    elif command == "inspect" and not output.read_text().startswith("{"):
        assert f"{frames:,}" in output.read_text()
    elif command == "inspect":
        report = json.loads(output.read_text())
        assert abs(report["seconds"]["max"] - frames / 100) < 0.03 and not report["problems"]
        assert "comparison" not in report or report["comparison"]["compared"] == 1
    else:
        ((_, matrix),) = featkit.read(output)
        assert len(matrix) == frames
        compute = featkit.mfcc if command == "mfcc" else featkit.fbank
        for first in (0, frames // 2, frames - 500):
            samples, _ = soundfile.read(wav, 499 * 160 + 400, first * 160, dtype="int16")
            # Some forms subtract a mean from each column, and some compress.
            error = matrix[first : first + 500] - compute(samples)
            assert np.ptp(error, axis=0).max() < 1, f"{output} is wrong from frame {first} on"


def long(corpora):
    env = {"PATH": os.pathsep.join([str(FEATKIT.parent), os.environ["PATH"]])}
    with _recording(corpora) as (folder, wav):
        (folder / "all").write_text(f"all {KEY} 0 {_frames(wav) / 100}\n")
        settings = {"env": env, "prepare": with_text(folder / "wav.scp")}
        for command, forms in FORMS.items():
            peaks = {}
            for form, line, output in forms:
                job = Weighed(folder / "job", ["bash", "-eo", "pipefail", "-c", line], **settings)
                job.run()
                with contextlib.chdir(job.folder):
                    _check_whole(command, job.folder / output, wav)
                peaks[form] = job.megabytes
                shutil.rmtree(job.folder)
            worst = max(peaks, key=peaks.get)
            over = [form for form in peaks if form != worst and peaks[form] >= 300]
            result = f"the most of {len(peaks)} forms: {worst}" if worst else ""
            result += f"; also over: {', '.join(over)}" if over else ""
            work = f"peak memory, `{command}` of one {10 * corpora.scale:g} h utterance"
            peak = peaks[worst]
            yield Row(work, "", f"{peak:.0f} MB", "", result, "< 300 MB", peak < 300)


def long_jobs(corpora):
    with _recording(corpora) as (folder, wav):
        for kind in ("wav", "flac"):
            files = folder / f"{kind}.scp", "out.ark", "out.scp"
            two, one = (
                Contestant(folder / f"jobs-{jobs}", [FEATKIT, "fbank", f"--jobs={jobs}", *files])
                for jobs in (2, 1)
            )
            with race(5, two, one):
                check_same_bytes(two, one)
                _check_whole("fbank", two.folder / "out.ark", wav)
            work = f"one {10 * corpora.scale:g} h utterance of {kind.upper()}, 2 jobs"
            yield faster(work, "1 job", two.seconds, one.seconds, 1.6)


BENCHMARKS = [long, long_jobs]
