"""The benchmarks of `--data-dir`. Each yields rows of the table."""

import functools
import os

import numpy as np

import featkit
from tests.bench.measure import (
    FEATKIT,
    Contestant,
    Row,
    at_most,
    faster,
    medians,
    peak_megabytes,
    race,
)
from tests.support.dask import dask_cluster
from tests.support.kaldi import kaldi_program

COMMAND = [FEATKIT, "fbank", "--data-dir=data", "--compress"]

# What steps/make_fbank.sh and steps/compute_cmvn_stats.sh run, without their checks and splitting.
KALDI = """set -e
for job in 1 2; do
  extract-segments scp,p:data/wav.scp data/segments.$job ark:- |
    compute-fbank-feats --num-mel-bins=80 --dither=0 --write-utt2dur=ark,t:dur.$job ark:- ark:- |
    copy-feats --compress=true --write-num-frames=ark,t:frames.$job ark:- \
      ark,scp:$PWD/$job.ark,$job.scp &
done
wait
cat 1.scp 2.scp > data/feats.scp
compute-cmvn-stats --spk2utt=ark:data/spk2utt scp:data/feats.scp ark,scp:$PWD/cmvn.ark,data/cmvn.scp
"""


def _lists(wav_scp, segments=None):
    """The lists of a data directory with a hundred utterances for each speaker."""
    lists = {"wav.scp": wav_scp.read_text()} | ({"segments": segments} if segments else {})
    lines = (segments or lists["wav.scp"]).splitlines(keepends=True)
    keys = [line.split()[0] for line in lines]
    groups = [keys[first : first + 100] for first in range(0, len(keys), 100)]
    return lists | {
        "utt2spk": "".join(f"{key} {group[0]}\n" for group in groups for key in group),
        "spk2utt": "".join(f"{group[0]} {' '.join(group)}\n" for group in groups),
        "segments.1": "".join(lines[: len(lines) // 2]),
        "segments.2": "".join(lines[len(lines) // 2 :]),
    }


def _write_lists(lists, folder):
    (folder / "data").mkdir(parents=True)
    for name, text in lists.items():
        (folder / "data" / name).write_text(text)


def with_text(wav_scp):
    """For a Contestant's `prepare`: writes a data directory with speakers and transcripts."""
    lists = {name: text for name, text in _lists(wav_scp).items() if "segments" not in name}
    keys = lists["utt2spk"].split()[::2]
    lists["text"] = "".join(f"{key} THE WORDS THAT ARE SAID IN {key}\n" for key in keys)
    return functools.partial(_write_lists, lists)


def _contestant(corpora, name, lists, command, **settings):
    prepare = functools.partial(_write_lists, lists)
    return Contestant(corpora.folder / name, command, prepare=prepare, **settings)


def _check_agreement(ours, theirs):
    """Compression turns a difference in the last bits into one of a step, now and then."""
    for name, tolerance in [("feats.scp", {"atol": 0.5}), ("cmvn.scp", {"rtol": 1e-4})]:
        tables = [featkit.open_table(x.folder / "data" / name) for x in (ours, theirs)]
        assert list(tables[0]) == list(tables[1])
        for key in list(tables[0])[:: 1 + len(tables[0]) // 200]:
            np.testing.assert_allclose(tables[0][key], tables[1][key], **tolerance)


def pipeline(corpora):
    wav_scp, segments = corpora.recording(10, 20)
    lists = _lists(wav_scp, segments.read_text())
    path = os.pathsep.join([os.path.dirname(kaldi_program("copy-feats")), os.environ["PATH"]])
    env = {"PATH": path, "OPENBLAS_NUM_THREADS": "1"}
    ours = _contestant(corpora, "featkit", lists, COMMAND)
    theirs = _contestant(corpora, "kaldi", lists, ["bash", "-c", KALDI], env=env)
    with race(3, ours, theirs):
        _check_agreement(ours, theirs)
        (again,) = medians([ours.time], 5)
        assert "all up to date" in ours.log
    work = f"{10 * corpora.scale:g} h of WAV with segments, to compressed features and CMVN"
    yield faster(work, "Kaldi's pipeline in two jobs", ours.seconds, theirs.seconds, 8)
    yield at_most("a second run, with nothing to do", "the first", again, ours.seconds, 0.2)


def dask(corpora):
    lists = _lists(corpora.files(20, "flac"))
    folders = [corpora.folder / f"dask-{workers}" for workers in (2, 1)]
    for folder in folders:
        folder.mkdir()
    with dask_cluster(folders[0], 2) as (pair, _), dask_cluster(folders[1], 1) as (lone, _):
        two, one = (
            _contestant(corpora, name, lists, [*COMMAND, f"--scheduler={address}"])
            for name, address in [("two", pair), ("one", lone)]
        )
        with race(3, two, one):
            _check_agreement(two, one)
    work = f"{20 * corpora.scale:g} h of FLAC on two one-thread Dask workers"
    yield faster(work, "one worker", two.seconds, one.seconds, 1.8)


def utterances(corpora):
    wav_scp, _ = corpora.recording(10, 20)
    seconds = int(1400 * corpora.scale)

    def lists(count):
        cuts = ((i, 20 * i // count, i % (10 * seconds) / 10) for i in range(count))
        segments = [f"utt{i:06d} long{r:02d} {start} {start + 1:.1f}\n" for i, r, start in cuts]
        return _lists(wav_scp, "".join(segments))

    counts = [int(count * corpora.scale) for count in (200_000, 20_000)]
    many, few = (_contestant(corpora, str(n), lists(n), COMMAND) for n in counts)
    with race(3, many, few):
        assert [len(featkit.open_table(x.folder / "data")) for x in (many, few)] == counts
    work, beside = f"{counts[0]:,} one-second utterances", f"{counts[1]:,}"
    yield at_most(work, beside, many.seconds, few.seconds, 11)
    peaks = (
        peak_megabytes(COMMAND, many.folder, prepare=functools.partial(_write_lists, lists(n)))
        for n in counts
    )
    yield Row("the same, peak memory", beside, *(f"{peak:.0f} MB" for peak in peaks), "", "", None)


BENCHMARKS = [pipeline, dask, utterances]
