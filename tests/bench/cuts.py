"""The benchmarks of lhotse's padded and mixed cuts, and of a million cuts. Each yields rows."""

import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import soundfile

from tests.bench.corpora import RATE
from tests.bench.manifests import race_with_lhotse
from tests.bench.measure import at_most, faster, medians
from tests.bench.on_the_fly import FIRST_BATCH, write_million_cuts
from tests.bench.release import RELEASE, environments

HOURS, ROUNDS = 10, 3


def mixed_cuts(corpora):
    """As icefall's recipes have them: noise from WAV files at 10 to 20 dB, and padding."""
    import lhotse

    (folder := corpora.folder / "mixed-cuts").mkdir()
    rng = np.random.default_rng(0)
    for number in range(100):
        soundfile.write(folder / f"{number}.wav", rng.normal(0, 0.1, 30 * RATE), RATE)
    noises = lhotse.CutSet.from_manifests(lhotse.RecordingSet.from_dir(folder, "*.wav")).to_eager()
    paths = [line.split()[1] for line in corpora.files(HOURS, "flac").read_text().splitlines()]
    speech = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(path).to_cut() for path in paths)

    def padded(cut):
        return cut.pad(cut.duration + 2, direction="both", preserve_id=True)

    noisy = speech.mix(noises, snr=(10, 20), preserve_id="left", random_mix_offset=True, seed=0)
    for what, cuts in [("padded", speech.map(padded)), ("padded and mixed", noisy.map(padded))]:
        ours, theirs = race_with_lhotse(corpora, cuts)
        work = f"{what} cuts to features and new cuts, {HOURS * corpora.scale:g} h of FLAC, 2 jobs"
        yield faster(work, "`compute_and_store_features`, 2 jobs", ours, theirs, 8)
    shutil.rmtree(folder)


def million_cuts(corpora):
    (folder := corpora.folder / "million-cuts").mkdir()
    count = write_million_cuts(corpora, folder / "cuts.jsonl.gz")
    cache = folder / "cache"

    def first_run(source):
        shutil.rmtree(cache, ignore_errors=True)
        command = [sys.executable, "-P", "-c", textwrap.dedent(FIRST_BATCH)]
        env = os.environ | source | {"FEATKIT_CACHE_DIR": str(cache)}
        return float(subprocess.check_output(command, cwd=folder, env=env))

    present, release = environments(corpora.folder)
    ours, theirs = medians([lambda: first_run(present), lambda: first_run(release)], ROUNDS)
    work = f"the first batch from a manifest of {count:,} cuts, with nothing cached"
    yield at_most(work, f"featkit at {RELEASE}", ours, theirs, 0.33)
    shutil.rmtree(folder)


BENCHMARKS = [mixed_cuts, million_cuts]
