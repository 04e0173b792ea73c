"""The benchmarks of training straight from audio, and from one-byte packs. Each yields rows."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import soundfile
import torch
from torch.utils.data import DataLoader

import featkit
from featkit.training import AudioDataset, FeatureDataset, make_loader
from tests.bench.corpora import RATE
from tests.bench.measure import Row, at_most, faster, interleaved, medians

WORKERS, ROUNDS, SECONDS_A_BATCH = 2, 3, 400
SPEEDS, SNR = (0.9, 1, 1.1), (10, 20)
_OURS = {"shuffle": True, "num_workers": WORKERS}


def _cut(key, path, samples):
    """As lhotse writes one."""
    span = {"id": key, "start": 0, "duration": samples / RATE, "channel": 0}
    words = {"text": "AND SO MY FELLOW AMERICANS ASK NOT " * 5, "speaker": key[:7]}
    recording = {
        "id": key,
        "sources": [{"type": "file", "channels": [0], "source": str(path)}],
        "sampling_rate": RATE,
        "num_samples": samples,
        "duration": samples / RATE,
        "channel_ids": [0],
    }
    supervisions = [span | {"recording_id": key} | words]
    return span | {"supervisions": supervisions, "recording": recording, "type": "MonoCut"}


def _files(scp):
    lines = map(str.split, scp.read_text().splitlines())
    return [(key, path, soundfile.info(path).frames) for key, path in lines]


def _manifest(path, files):
    with gzip.open(path, "wt", compresslevel=1) as out:
        out.writelines(json.dumps(_cut(*file)) + "\n" for file in files)
    return path


def _epoch(loader, pick, frames, slack=0.0):
    def run():
        total = 0
        for data, lengths in map(pick, loader):
            data.flatten()[::1024].sum()  # Touches every page, as a training step would.
            total += int(lengths.sum())
        assert abs(total / frames - 1) <= slack, (total, frames)

    return run


def _feats(batch):
    return batch["feats"]


def _as_it_is(batch):
    return batch


class OverCuts:
    """lhotse's own K2SpeechRecognitionDataset does this and more."""

    def __init__(self, strategy, *transforms):
        self.strategy, self.transforms = strategy, transforms

    def __getitem__(self, cuts):
        for transform in self.transforms:
            cuts = transform(cuts)
        return self.strategy(cuts)


def _lhotse_loader(cuts, dataset):
    from lhotse.dataset import DynamicBucketingSampler

    buckets = max(2, min(30, len(cuts) // 100))
    with warnings.catch_warnings(action="ignore"):  # It would have the cuts read lazily.
        sampler = DynamicBucketingSampler(
            cuts, max_duration=SECONDS_A_BATCH, num_buckets=buckets, shuffle=True
        )
    return DataLoader(dataset, batch_size=None, sampler=sampler, num_workers=WORKERS)


def _noises_and_responses(folder):
    """WAV files, as MUSAN and the usual sets of rooms have: noise of 30 s, and 1 s of decay."""
    rng = np.random.default_rng(0)
    for name in ("noise", "rirs"):
        (folder / name).mkdir()
    for number in range(100):
        soundfile.write(folder / f"noise/{number}.wav", rng.normal(0, 0.1, 30 * RATE), RATE)
    for number in range(1000):
        response = rng.normal(0, 0.1, RATE) * np.exp(-np.arange(RATE) / rng.uniform(500, 2500))
        response[rng.integers(20, 200)] = 0.9
        soundfile.write(folder / f"rirs/{number}.wav", response, RATE)
    return folder / "noise", folder / "rirs"


def perturbing(corpora):
    from lhotse import CutSet, Fbank, RecordingSet
    from lhotse.dataset import CutMix, OnTheFlyFeatures, PerturbSpeed, ReverbWithImpulseResponse

    (folder := corpora.folder / "perturbing").mkdir()
    files = _files(corpora.files(10, "flac"))
    manifest, (noise, rirs) = (
        _manifest(folder / "cuts.jsonl.gz", files),
        _noises_and_responses(folder),
    )
    cuts, front = CutSet.from_file(manifest).to_eager(), featkit.FrontEnd("lhotse")
    frames = sum(samples for *_, samples in files) / 160
    noises = CutSet.from_manifests(RecordingSet.from_dir(noise, "*.wav"))
    speed = PerturbSpeed([x for x in SPEEDS if x != 1], p=2 / 3)
    room = ReverbWithImpulseResponse(RecordingSet.from_dir(rirs, "*.wav"), p=0.5)
    mix = CutMix(noises, SNR, p=0.5, pad_to_longest=False, random_mix_offset=True)
    first = f"an epoch of {10 * corpora.scale:g} h of FLAC at three speeds, {WORKERS} workers"
    second = "the same, with noise on half of the utterances, and reverberation on half"
    for work, more, transforms, target in (
        (first, {}, [speed], 8),
        (second, {"noise": noise, "snr": SNR, "reverb": rirs}, [speed, room, mix], 5),
    ):
        dataset = AudioDataset(manifest, front, speed=SPEEDS, **more)
        ours = make_loader(dataset, max_frames=100 * SECONDS_A_BATCH, **_OURS)
        theirs = _lhotse_loader(cuts, OverCuts(OnTheFlyFeatures(Fbank()), *transforms))
        epochs = [_epoch(ours, _feats, frames, 0.05), _epoch(theirs, _as_it_is, frames, 0.05)]
        epochs[0]()  # The kernels are compiled.
        yield faster(work, "lhotse's `OnTheFlyFeatures`", *interleaved(epochs, ROUNDS, 1), target)
    shutil.rmtree(folder)


class OverSoundfile:
    def __init__(self, files):
        from transformers import WhisperFeatureExtractor

        self.files, self.extractor = files, WhisperFeatureExtractor()

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        samples, rate = soundfile.read(self.files[index][1], dtype="float32")
        return self.extractor(samples, sampling_rate=rate, return_tensors="pt").input_features[0]


def whisper_batches(corpora):
    files = _files(scp := corpora.files(10, "flac"))
    dataset, plain = AudioDataset(scp, featkit.FrontEnd("whisper")), OverSoundfile(files)
    assert abs(dataset[0]["feats"] - plain[0].numpy().T).max() < 1e-3
    frames = 3000 * len(files)
    epochs = [
        _epoch(make_loader(dataset, 16, **_OURS), _feats, frames),
        _epoch(DataLoader(plain, 16, **_OURS), lambda x: (x, torch.tensor(3000 * len(x))), frames),
    ]
    work = f"Whisper's batches of 16 from {10 * corpora.scale:g} h of FLAC, {WORKERS} workers"
    beside = "soundfile and transformers' extractor in a DataLoader"
    yield faster(work, beside, *interleaved(epochs, ROUNDS, 1), 8)


def one_byte(corpora):
    from lhotse import CutSet, Features, LilcomChunkyWriter, MonoCut
    from lhotse.dataset import PrecomputedFeatures

    (folder := corpora.folder / "one-byte").mkdir()
    frames = featkit.pack(corpora.files(10, "flac"), folder / "floats", device="cpu").frames
    featkit.pack(folder / "floats", folder / "bytes", compress=True)
    with LilcomChunkyWriter(folder / "lilcom") as writer:
        cuts = []
        for key, matrix in featkit.read(folder / "floats"):
            seconds, place = len(matrix) / 100, (writer.storage_path, writer.write(key, matrix))
            features = Features("fbank", *matrix.shape, 0.01, RATE, 0, seconds, writer.name, *place)
            cuts.append(MonoCut(key, 0, seconds, 0, features=features))
    ours = make_loader(FeatureDataset(folder / "bytes"), max_frames=100 * SECONDS_A_BATCH, **_OURS)
    theirs = _lhotse_loader(CutSet.from_cuts(cuts), OverCuts(PrecomputedFeatures()))
    epochs = [_epoch(ours, _feats, frames), _epoch(theirs, _as_it_is, frames)]
    epochs[0]()
    work = f"an epoch of {10 * corpora.scale:g} h from a one-byte pack, {WORKERS} workers"
    yield faster(work, "lhotse on lilcom features", *interleaved(epochs, ROUNDS, 1), 3)
    small, large = (
        sum(path.stat().st_size for path in (folder / name).iterdir()) / 1e6
        for name in ("bytes", "floats")
    )
    sizes = f"{small:.0f} MB", f"{large:.0f} MB", f"{small / large:.2f} of the size"
    yield Row("that pack", "one of float32", *sizes, "", None)
    shutil.rmtree(folder)


# Each has done its imports before the clock starts, as a training script has.
FIRST_BATCH = """
    import time, torch, featkit
    from featkit.training import AudioDataset, make_loader
    started = time.perf_counter()
    dataset = AudioDataset("cuts.jsonl.gz", featkit.FrontEnd("lhotse"), speed=(0.9, 1, 1.1))
    next(batches := iter(make_loader(dataset, max_frames=40000, shuffle=True, num_workers=2)))
    print(time.perf_counter() - started)
"""
_LAZY_SAMPLER = """
    import time, torch, lhotse
    from lhotse.dataset import DynamicBucketingSampler, OnTheFlyFeatures, PerturbSpeed
    class Dataset:
        def __getitem__(self, cuts):
            return OnTheFlyFeatures(lhotse.Fbank())(PerturbSpeed([0.9, 1.1], p=2 / 3)(cuts))
    started = time.perf_counter()
    cuts = lhotse.CutSet.from_jsonl_lazy("cuts.jsonl.gz")
    sampler = DynamicBucketingSampler(cuts, max_duration=400, shuffle=True)
    loader = torch.utils.data.DataLoader(Dataset(), None, sampler=sampler, num_workers=2)
    next(batches := iter(loader))
    print(time.perf_counter() - started)
"""


def write_million_cuts(corpora, path):
    """Returns how many there are at this scale."""
    files, count = _files(corpora.files(1, "flac")), int(1e6 * corpora.scale)
    lines = ((f"spk{i // 500:04d}-{i:07d}", *files[i % len(files)][1:]) for i in range(count))
    _manifest(path, lines)
    return count


def million_lines(corpora):
    (folder := corpora.folder / "million-lines").mkdir()
    count = write_million_cuts(corpora, folder / "cuts.jsonl.gz")

    def measure(script):
        command = [sys.executable, "-c", textwrap.dedent(script)]
        env = os.environ | {"FEATKIT_CACHE_DIR": str(folder / "cache")}
        return float(subprocess.check_output(command, cwd=folder, env=env))

    def measure_cold():
        shutil.rmtree(folder / "cache", ignore_errors=True)
        return measure(FIRST_BATCH)

    [cold] = medians([measure_cold], 1)
    timers = [lambda: measure(FIRST_BATCH), lambda: measure(_LAZY_SAMPLER)]
    (ours, theirs), beside = medians(timers, ROUNDS), "lhotse's lazy `DynamicBucketingSampler`"
    work = f"the first batch from a manifest of {count:,} cuts, on a second run"
    yield at_most(work, beside, ours, theirs, 1)
    yield faster("the same on the first run, with nothing cached", "the same", cold, theirs, None)
    shutil.rmtree(folder)


BENCHMARKS = [perturbing, whisper_batches, one_byte, million_lines]
