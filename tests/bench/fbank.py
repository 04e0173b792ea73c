"""The benchmarks of `featkit fbank` on the CPU. Each yields rows of the table."""

import contextlib
import functools
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import soundfile
from asrfront.sensevoice import fbank_raw

import featkit
from tests.bench.corpora import RATE
from tests.bench.internals import forget_kernels, has_avx512
from tests.bench.measure import (
    FEATKIT,
    Contestant,
    Row,
    at_most,
    check_agreement,
    faster,
    interleaved,
    medians,
    peak_megabytes,
    race,
)
from tests.support.kaldi import kaldi_program
from tests.support.tolerance import assert_close

HAMMING = "--window-type=hamming"  # asrfront's only window


def _command(wav_scp, *flags):
    return [FEATKIT, "fbank", *flags, wav_scp, "out.ark", "out.scp"]


def _ours(corpora, wav_scp, *flags):
    return Contestant(corpora.folder / "featkit", _command(wav_scp, *flags))


def _peer(corpora, name, threads, wav_scp):
    script = Path(__file__).with_name("peers.py")
    command = [sys.executable, "-P", script, name, str(threads), wav_scp, "."]
    return Contestant(corpora.folder / f"{name}-{threads}", command)


def _hours(corpora, hours):
    return f"{hours * corpora.scale:g} h"


def kernel(corpora):
    clip = corpora.speech[: 12 * RATE]
    assert_close(featkit.fbank(clip, window_type="hamming"), fbank_raw(clip))
    ours, theirs, dithered = interleaved(
        [
            lambda: featkit.fbank(clip, window_type="hamming"),
            lambda: fbank_raw(clip),
            lambda: featkit.fbank(clip, window_type="hamming", dither=1),
        ],
        ours=(0, 2),
    )
    target = 6 if has_avx512() else 3.5
    yield faster("`featkit.fbank`, one thread, 12 s", "asrfront", ours, theirs, target)
    yield at_most("the same with dither 1", "itself without", dithered, ours, 2)
    with _compiled_for("avx2"):
        times = interleaved(
            [lambda: featkit.fbank(clip, window_type="hamming"), lambda: fbank_raw(clip)]
        )
    yield faster("`featkit.fbank`, compiled for AVX2 only", "asrfront", *times, 3.5)


@contextlib.contextmanager
def _compiled_for(cpu):
    with mock.patch.dict(os.environ, FEATKIT_CPU=cpu):
        forget_kernels()
        yield
    forget_kernels()


def mfcc(corpora):
    wav_scp, clip = corpora.files(20, "wav"), corpora.speech[: 12 * RATE]
    for bins, cepstra in [(23, 13), (40, 40), (80, 80)]:
        flag = f"--num-mel-bins={bins}"
        command = [FEATKIT, "mfcc", flag, f"--num-ceps={cepstra}", wav_scp, "out.ark", "out.scp"]
        ours, theirs = Contestant(corpora.folder / "mfcc", command), _ours(corpora, wav_scp, flag)
        with race(5, ours, theirs):
            assert ours.table().keys() == theirs.table().keys()
        kernels = interleaved(
            [
                functools.partial(featkit.mfcc, clip, num_mel_bins=bins, num_ceps=cepstra),
                functools.partial(featkit.fbank, clip, num_mel_bins=bins),
            ],
            ours=(0, 1),
        )
        work = f"`mfcc`, {cepstra} cepstra of {bins} bins, {_hours(corpora, 20)} of WAV"
        row = at_most(work, "`fbank` with as many bins", ours.seconds, theirs.seconds, 1.3)
        result = f"{row.result}; the kernel alone {kernels[0] / kernels[1]:.2f}"
        names = (f"`featkit.{name}`, {bins} bins, 12 s" for name in ("mfcc", "fbank"))
        yield row._replace(result=result, timed=(*row.timed, *zip(names, kernels, strict=True)))


def kaldi(corpora):
    wav_scp = corpora.files(20, "wav")
    lines, jobs = wav_scp.read_text().splitlines(keepends=True), []
    for job in range(2):
        share = wav_scp.with_name(f"wav.{job}.scp")
        share.write_text("".join(lines[job::2]))
        flags = ["--num-mel-bins=80", "--dither=0", f"scp:{share}", f"ark,scp:{job}.ark,{job}.scp"]
        jobs.append([kaldi_program("compute-fbank-feats"), *flags])
    ours = _ours(corpora, wav_scp)
    theirs = Contestant(corpora.folder / "kaldi", *jobs, env={"OPENBLAS_NUM_THREADS": "1"})
    with race(3, ours, theirs):
        check_agreement(ours, theirs)
    work = f"{_hours(corpora, 20)} of WAV, 2 to 22 s each"
    yield faster(work, "two Kaldi jobs", ours.seconds, theirs.seconds, 12)


def torchaudio(corpora):
    wav_scp = corpora.files(20, "wav")
    ours, theirs = _ours(corpora, wav_scp), _peer(corpora, "torchaudio", 1, wav_scp)
    with race(3, ours, theirs):
        check_agreement(ours, theirs)
    work = f"{_hours(corpora, 20)} of WAV"
    yield faster(work, "a loop over torchaudio", ours.seconds, theirs.seconds, 20)


def wav(corpora):
    wav_scp = corpora.files(20, "wav")
    ours, theirs = _ours(corpora, wav_scp, HAMMING), _peer(corpora, "asrfront", 2, wav_scp)
    with race(5, ours, theirs):
        check_agreement(ours, theirs)
    work = f"{_hours(corpora, 20)} of WAV"
    yield faster(work, "asrfront and soundfile, two threads", ours.seconds, theirs.seconds, 2)


def moving(corpora):
    wav_scp = corpora.files(20, "wav")
    ours, theirs = _ours(corpora, wav_scp), _peer(corpora, "moving", 2, wav_scp)
    with race(5, ours, theirs):
        sizes = [sum(ark.stat().st_size for ark in x.folder.glob("*.ark")) for x in (ours, theirs)]
        assert sizes[0] == sizes[1]
    work = f"{_hours(corpora, 20)} of WAV"
    yield at_most(work, "only reading and writing, two threads", ours.seconds, theirs.seconds, 1.25)


def flac(corpora):
    wav_scp = corpora.files(10, "flac")
    ours, theirs = _ours(corpora, wav_scp), _peer(corpora, "decoding", 2, wav_scp)
    with race(5, ours, theirs):
        assert len(ours.table()) == len(wav_scp.read_text().splitlines())
    work = f"{_hours(corpora, 10)} of FLAC"
    yield at_most(work, "only decoding, two threads", ours.seconds, theirs.seconds, 1.2)


def short(corpora):
    wav_scp = corpora.files(10, "wav", 1, 1)
    ours = _ours(corpora, wav_scp, HAMMING)
    peers = {threads: _peer(corpora, "asrfront", threads, wav_scp) for threads in (1, 2, 4)}
    with race(5, ours, *peers.values()):
        best = min(peers, key=lambda threads: peers[threads].seconds)
        check_agreement(ours, peers[best])
    work = f"{_hours(corpora, 10)} of one-second WAV"
    beside = f"asrfront and soundfile, threads: {best} (best of 1, 2, 4)"
    yield faster(work, beside, ours.seconds, peers[best].seconds, 3)


def scaling(corpora):
    for work, wav_scp, target in [
        (f"{_hours(corpora, 10)} of FLAC", corpora.files(10, "flac"), 1.8),
        (f"{_hours(corpora, 10)} of one-second WAV", corpora.files(10, "wav", 1, 1), 1.5),
    ]:
        two, one = (
            Contestant(corpora.folder / f"jobs-{jobs}", _command(wav_scp, f"--jobs={jobs}"))
            for jobs in (2, 1)
        )
        with race(5, two, one):
            check_agreement(two, one)
        yield faster(f"{work}, 2 jobs", "1 job", two.seconds, one.seconds, target)


def memory(corpora):
    long_scp, segments = corpora.recording(10)
    for work, command in [
        (f"{_hours(corpora, 20)} of WAV", _command(corpora.files(20, "wav"))),
        (f"one {_hours(corpora, 10)} WAV, segments", _command(long_scp, "--segments", segments)),
    ]:
        peak = peak_megabytes(command, corpora.folder / "featkit")
        yield Row(f"peak memory, {work}", "", f"{peak:.0f} MB", "", "", "< 400 MB", peak < 400)


def startup(corpora):
    clip = corpora.folder / "clip.wav"
    soundfile.write(clip, corpora.speech[: 2 * RATE], RATE)
    for work, command, imports, target in [
        ("`featkit --help`", [FEATKIT, "--help"], "import numpy, click", 1.5),
        ("one short file", _command(clip), "import numba", 2.5),
    ]:
        ours = Contestant(corpora.folder / "featkit", command)
        theirs = Contestant(corpora.folder / "python", [sys.executable, "-c", imports])
        with race(15, ours, theirs):
            yield at_most(work, f"`{imports}`", ours.seconds, theirs.seconds, target)
    cache = corpora.folder / "empty-cache"
    first = Contestant(corpora.folder / "first", _command(clip), env={"FEATKIT_CACHE_DIR": cache})

    def compiling():
        seconds = first.run()
        shutil.rmtree(cache)
        return seconds

    work, (seconds,) = "the first run, which compiles", medians([compiling], 1)
    yield Row(work, "", f"{seconds:.2f} s", "", "", "< 15 s", seconds < 15, ((work, seconds),))


BENCHMARKS = [
    kernel,
    mfcc,
    kaldi,
    torchaudio,
    wav,
    moving,
    flac,
    short,
    scaling,
    memory,
    startup,
]
