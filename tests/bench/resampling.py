"""The benchmarks of resampling. Each yields rows of the table."""

import shutil

import soundfile
import soxr

from tests.bench.corpora import RATE
from tests.bench.measure import FEATKIT, Contestant, at_most, check_agreement, race
from tests.bench.release import TARGET, environments

HOURS = 10


def _at_rate(wav_scp, rate, folder):
    """The path of a wav.scp with the same speech at another rate."""
    folder.mkdir()
    lines = []
    for key, path in map(str.split, wav_scp.read_text().splitlines()):
        samples, _ = soundfile.read(path, dtype="float32")
        soundfile.write(folder / f"{key}.wav", soxr.resample(samples, RATE, rate), rate)
        lines.append(f"{key} {folder / key}.wav\n")
    (folder / "wav.scp").write_text("".join(lines))
    return folder / "wav.scp"


def resampling(corpora):
    for rate in (48000, 44100, 22050, 8000):
        wav_scp = _at_rate(corpora.files(HOURS, "wav"), rate, corpora.folder / f"at-{rate}")
        allow = f"--allow-{'down' if rate > RATE else 'up'}sample"
        flags = "--jobs=1", f"--sample-frequency={RATE}", allow
        command = [FEATKIT, "fbank", *flags, wav_scp, "out.ark", "out.scp"]
        ours, theirs = (
            Contestant(corpora.folder / name, command, env=env)
            for name, env in zip(("featkit", "release"), environments(corpora.folder), strict=True)
        )
        with race(5, ours, theirs):
            check_agreement(ours, theirs)
        shutil.rmtree(wav_scp.parent)
        work = f"{HOURS * corpora.scale:g} h of {rate / 1000:g} kHz WAV, Kaldi's resampler, one job"
        yield at_most(work, "the release", ours.seconds, theirs.seconds, TARGET)


BENCHMARKS = [resampling]
