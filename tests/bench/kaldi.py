"""Pitch, PLP, the spectrogram, the steps and make_mfcc.sh, beside Kaldi. Each side has one core."""

import itertools
import os
import shlex
import shutil
import subprocess

import numpy as np

import featkit
from tests.bench.directories import with_text
from tests.bench.measure import FEATKIT, Contestant, faster, race
from tests.support import oracles
from tests.support.tolerance import assert_cepstra_close, assert_close

OUT = "ark,scp:out.ark,out.scp"
# What make_fbank_pitch.sh runs.
WITH_PITCH = """paste-feats --length-tolerance=2 \
  "ark:compute-fbank-feats --dither=0 --num-mel-bins=80 scp,p:{0} ark:- |" \
  "ark,s,cs:compute-kaldi-pitch-feats scp,p:{0} ark:- | process-kaldi-pitch-feats ark:- ark:- |" \
  ark:- | copy-feats --compress=true ark:- {1}"""
FORMS = {"": "feats.scp", ", compressed": "small.scp"}  # Kaldi's scripts store the second.
STEPS = [
    "add-deltas {mfcc}",
    "splice-feats {mfcc}",
    "apply-cmvn --norm-vars --utt2spk=ark:{}/utt2spk scp:{}/cmvn.scp {mfcc}",
    "apply-cmvn-sliding --center --cmn-window=300 {mfcc}",
    "transform-feats {}/lda.mat {mfcc}",
    "subsample-feats --n=3 {mfcc}",
    "select-feats 0-12 {mfcc}",
    "select-voiced-frames {mfcc} scp:{}/vad.scp",
    "process-kaldi-pitch-feats --delta-pitch-noise-stddev=0 ark:{}/pitch.ark",
]


def _sides(corpora, our_line, their_line=None, **settings):
    """The same shell line with either's programs first on the PATH, unless there are two."""
    links = corpora.store / "links"
    subprocess.run([FEATKIT, "kaldi", "--link", links], check=True, capture_output=True)
    folders = {"featkit": links, "kaldi": os.path.dirname(oracles.kaldi_program("copy-feats"))}
    core = "taskset", "-c", str(min(os.sched_getaffinity(0)))
    path = f"{os.path.dirname(FEATKIT)}:utils:/usr/bin:/bin"
    return [
        Contestant(
            corpora.folder / name,
            [*core, "bash", "-eo", "pipefail", "-c", line],
            env={"PATH": f"{folder}:{path}", "OPENBLAS_NUM_THREADS": "1", "LC_ALL": "C"},
            **settings,
        )
        for (name, folder), line in zip(
            folders.items(), (our_line, their_line or our_line), strict=True
        )
    ]


def _samples(*sides):
    """The rows of 50 utterances from each."""
    ours, theirs = (side.table() for side in sides)
    assert ours and list(ours) == list(theirs)
    keys = list(ours)[:: 1 + len(ours) // 50]
    return [np.concatenate([featkit.load(table[key]) for key in keys]) for table in (ours, theirs)]


def _same_pitch(ours, theirs):
    assert (abs(ours[:, 1] / theirs[:, 1] - 1) <= 0.01).mean() >= 0.99


def kinds(corpora):
    for kind, program, hours, check, target in [
        ("pitch", "compute-kaldi-pitch-feats", 4, _same_pitch, 5),
        ("plp", "compute-plp-feats --dither=0", 10, assert_cepstra_close, 8),
        (
            "spectrogram",
            "compute-spectrogram-feats --dither=0",
            10,
            lambda *x: assert_close(*(y[:, 1:] for y in x)),
            4,
        ),
    ]:
        files = f"scp:{corpora.files(hours, 'wav')} {OUT}"
        sides = _sides(corpora, f"featkit {kind} {files}", f"{program} {files}")
        with race(3, *sides):
            check(*_samples(*sides))
        work = f"`{kind}`, {hours * corpora.scale:g} h of WAV"
        yield faster(work, f"`{program.split()[0]}`", *(x.seconds for x in sides), target)


def with_pitch(corpora):
    wav_scp = corpora.files(4, "wav")
    line = f"featkit fbank --with-pitch --compress {wav_scp} {OUT}"
    with race(3, *(sides := _sides(corpora, line, WITH_PITCH.format(wav_scp, OUT)))):
        ours, theirs = _samples(*sides)
        assert (abs(ours - theirs) < 0.5).mean() > 0.999
    work = f"`fbank --with-pitch --compress`, {4 * corpora.scale:g} h"
    yield faster(work, "the pipeline of make_fbank_pitch.sh", *(x.seconds for x in sides), 6)


def steps(corpora):
    with_text(wav_scp := corpora.files(10, "wav"))(corpora.folder / "steps")
    data = corpora.folder / "steps/data"
    featkit.extract_data_dir(data, "mfcc", num_mel_bins=40, num_ceps=40)
    featkit.compute_vad(data_dir=data, vad_energy_threshold=9)
    featkit.extract_features(wav_scp, data / "pitch.ark", features="pitch")
    rows = np.random.default_rng(0).normal(size=(40, 41)) / 6
    (data / "lda.mat").write_text(" [\n" + "\n".join(" ".join(map(str, x)) for x in rows) + " ]\n")
    featkit.convert(data / "feats.scp", data / "small.ark", data / "small.scp", compress=True)
    for step, (form, index) in itertools.product(STEPS, FORMS.items()):
        if form and "{mfcc}" not in step:
            continue
        line = step.replace("{mfcc}", f"scp:{{}}/{index}").replace("{}", shlex.quote(str(data)))
        with race(3, *(sides := _sides(corpora, f"{line} {OUT}"))):
            np.testing.assert_allclose(*_samples(*sides), atol=1e-3)
        work = f"`{step.split()[0]}`, {10 * corpora.scale:g} h{form}"
        yield faster(work, "Kaldi's", *(x.seconds for x in sides), 1)
    shutil.rmtree(data.parent)


def make_mfcc(corpora):
    scripts, lists = oracles.folder("FEATKIT_KALDI_SCRIPTS"), with_text(corpora.files(10, "wav"))

    def prepare(folder):
        lists(folder)
        for name in ("steps", "utils"):
            (folder / name).symlink_to(scripts / name)
        (folder / "conf").mkdir()
        (folder / "conf/mfcc.conf").write_text("--use-energy=false\n--dither=0\n")
        (folder / "path.sh").touch()

    line = "steps/make_mfcc.sh --nj 1 data; cp data/feats.scp out.scp"
    with race(3, *(sides := _sides(corpora, line, prepare=prepare))):
        ours, theirs = _samples(*sides)
        assert (abs(ours - theirs) / np.ptp(theirs, axis=0) < 0.02).mean() > 0.999
    work = f"steps/make_mfcc.sh, {10 * corpora.scale:g} h, with the links"
    yield faster(work, "with Kaldi", *(x.seconds for x in sides), 3)


BENCHMARKS = [kinds, with_pitch, steps, make_mfcc]
