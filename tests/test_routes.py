"""Every route from a corpus to features gives the same values, to the bit.

Each case draws a corpus, a front end and the options for its input at random, from a fixed seed.
The command's table is the reference. Its samples are checked against plain arithmetic here, and its
features against the real toolkits elsewhere.
"""

import pickle
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from featkit.training import AudioDataset, FeatureDataset
from tests.support.backends import need
from tests.support.files import CLIPS, assert_same, bash, clip_samples, table_of, write

SEEDS = range(40)
QUICK_SEEDS = 16
# Each with whether its frames can be computed before the utterance has ended.
FRONT_ENDS = [
    ({"preset": "featkit"}, True),
    ({"preset": "kaldi", "dither": 1}, True),
    ({"preset": "kaldi", "features": "mfcc", "snip_edges": False}, True),
    ({"preset": "kaldi", "features": "plp"}, True),
    ({"preset": "wenet"}, True),
    ({"preset": "lhotse"}, True),
    ({"preset": "whisper", "pad_to": 3}, False),
    ({"preset": "parakeet"}, False),
]
STEPS = ["add-deltas", "splice-feats --left-context=1 --right-context=2", "subsample-feats --n=2"]
RESAMPLE = {"sample_frequency": 16000, "allow_downsample": True, "allow_upsample": True}


@dataclass
class Case:
    rate: int
    channels: int
    extension: str
    has_segments: bool
    front: dict  # the options of `FrontEnd`
    is_streamable: bool
    speed: tuple
    chunk: float
    channel: int | str
    steps: list
    parts: int

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        front, is_streamable = FRONT_ENDS[seed % len(FRONT_ENDS)]
        channels = draw.choice([1, 2])
        steps = draw.sample(STEPS, draw.choice([0, 0, 1, 2]))
        return cls(
            rate=draw.choice([16000, 16000, 8000, 22050]),
            channels=channels,
            extension=draw.choice(["wav", "flac"]),
            has_segments=draw.random() < 0.6,
            front=front | RESAMPLE,
            is_streamable=is_streamable,
            speed=draw.choice([(1,), (1,), (0.9, 1), (1.1,)]),
            chunk=draw.choice([0, 0, 0.5]),
            channel=draw.choice([0, 1, "mix", "each"] if channels == 2 else [-1, 0, "mix", "each"]),
            steps=steps,
            parts=draw.choice([2, 3]),
        )

    @property
    def input_options(self):
        options = {"speed": self.speed, "chunk": self.chunk, "channel": self.channel}
        return options | ({"segments": "segments"} if self.has_segments else {})

    def routes(self):
        """The routes that can express this case, besides those that can express any."""
        # A dataset's own `speed` is lhotse's and not sox's, and extract-segments cannot mix.
        is_plain = self.speed == (1,)
        applies = {
            "stream": self.is_streamable,
            "dataset": is_plain,
            "arithmetic": is_plain and not self.chunk,
            "file": is_plain and not (self.chunk or self.has_segments or self.channel == "each"),
            "programs": is_plain and (self.channel != "mix" or self.channels == 1),
        }
        return {route for route, holds in applies.items() if holds}


def write_corpus(case, seed):
    """Returns each recording's samples, with a column for each channel, and each segment."""
    draw = random.Random(seed)
    speech = np.concatenate([clip_samples(path) for path in sorted(CLIPS.iterdir())])
    recordings, segments = {}, {}
    for name in ("a", "b", "c"):
        length = int(case.rate * draw.uniform(1.6, 2.4))
        columns = [np.roll(speech, draw.randrange(len(speech)))[:length] for _ in range(2)]
        recordings[name] = np.stack(columns[: case.channels], axis=1)
        soundfile.write(f"{name}.{case.extension}", recordings[name], case.rate)
        for number in range(2):
            start = round(draw.uniform(0, 0.7), 5)  # between samples, so that the rounding counts
            segments[f"{name}{number}"] = name, start, round(start + draw.uniform(0.6, 0.9), 5)
    write("wav.scp", "".join(f"{name} {name}.{case.extension}\n" for name in recordings))
    write("segments", "".join(f"{key} {a} {b} {c}\n" for key, (a, b, c) in segments.items()))
    return recordings, segments


def samples_by_arithmetic(case, recordings, segments, rounding):
    cut = recordings
    if case.has_segments:
        cut = {}
        for key, (name, start, end) in segments.items():
            first, stop = int(start * case.rate + 0.5), int(end * case.rate + 0.5)
            if rounding == "truncate":
                first = int(start * case.rate)
                stop = first + int((end - start) * case.rate)
            cut[key] = recordings[name][first:stop]
    if case.channel == "each":
        return {f"{key}-{n}": x[:, n] for key, x in cut.items() for n in range(case.channels)}
    if case.channel == "mix":
        return {key: x.mean(axis=1) for key, x in cut.items()}
    return {key: x[:, max(0, case.channel)] for key, x in cut.items()}


def streamed(front, samples, rate, key):
    stream = front.stream(rate, key=key)
    pieces = [stream.accept(piece) for piece in np.array_split(samples, 7)]
    return np.concatenate([*pieces, stream.finish()])


def cases():
    slow = pytest.mark.slow
    return [pytest.param(seed, marks=[slow] * (seed >= QUICK_SEEDS)) for seed in SEEDS]


def test_the_quick_cases_reach_every_route_and_every_option():
    drawn = [Case.draw(seed) for seed in SEEDS[:QUICK_SEEDS]]
    routes = set().union(*(case.routes() for case in drawn))
    assert routes == {"stream", "dataset", "arithmetic", "file", "programs"}
    assert {case.channel for case in drawn} >= {0, 1, "mix", "each"}
    for option in ("has_segments", "chunk", "steps"):
        assert {bool(getattr(case, option)) for case in drawn} == {False, True}
    assert len({case.speed for case in drawn}) == 3


@pytest.mark.parametrize("seed", cases())
def test_every_route_gives_the_commands_features(seed):
    case = Case.draw(seed)
    recordings, segments = write_corpus(case, seed)
    options = case.front | {"then": case.steps}
    job = options | case.input_options | {"device": "cpu"}
    featkit.extract_features("wav.scp", "all.ark", "all.scp", write_segments="written", **job)
    expected = table_of("all.scp")
    assert len(expected) >= 3

    featkit.extract_features("wav.scp", "part.JOB.ark", "parts.scp", parts=case.parts, **job)
    assert_same(table_of("parts.scp"), expected)
    featkit.pack("wav.scp", "pack", shuffle=False, **job)
    assert_same({x["key"]: x["feats"] for x in FeatureDataset("pack", mode="test")}, expected)
    if case.steps:
        featkit.extract_features("wav.scp", "bare.ark", **job | {"then": []})
        featkit.convert("bare.ark", "stepped.ark", then=case.steps)
        assert_same(table_of("stepped.ark"), expected)

    channel = {} if case.channel == "each" else {"channel": case.channel}
    front = featkit.FrontEnd(**options, **channel)
    corpus = featkit.open_corpus("wav.scp", front=front, **case.input_options)
    # The command leaves out a last chunk that is too short for a frame.
    samples = {x.key: x.load()[0] for x in corpus if x.key in expected or x.duration > 0.05}
    config = write("front.conf", front.config())
    kind = case.front.get("features", "fbank")
    for equal in front, featkit.FrontEnd.from_config(config), pickle.loads(pickle.dumps(front)):
        assert equal == front
        assert_same({k: equal(x, case.rate, key=k) for k, x in samples.items()}, expected)
        if "dataset" in case.routes():
            lists = {"segments": "segments"} if case.has_segments else {}
            if case.chunk or case.channel == "each":
                lists = {"segments": "written"}
            dataset = AudioDataset("wav.scp", equal, mode="test", **lists)
            assert_same({item["key"]: item["feats"] for item in dataset}, expected)

    if "arithmetic" in case.routes():
        rounding = "truncate" if case.front["preset"] == "wenet" else "nearest"
        by_hand = samples_by_arithmetic(case, recordings, segments, rounding)
        assert_same({key: x * 32768 for key, x in samples.items()}, by_hand)
    if "stream" in case.routes():
        assert_same({k: streamed(front, x, case.rate, k) for k, x in samples.items()}, expected)
    if "file" in case.routes():
        assert_same({k: front(f"{k}.{case.extension}", key=k) for k in recordings}, expected)
    if "programs" in case.routes():
        write("bare.conf", featkit.FrontEnd(**case.front).config())
        programs = [
            "extract-segments --min-segment-length=0 scp:wav.scp written ark:-",
            f"compute-{kind}-feats --config=bare.conf ark:- ark:-",
            *(f"{step} ark:- ark:-" for step in case.steps),
        ]
        pipeline = " | ".join(f"featkit kaldi {program}" for program in programs)
        result = bash(f"set -o pipefail; {pipeline}")
        assert result.returncode == 0, result.stderr.decode()
        Path("programs.ark").write_bytes(result.stdout)
        assert_same(table_of("programs.ark"), expected)


@pytest.mark.parametrize("seed", cases())
def test_the_module_gives_the_commands_features(seed):
    need("torch")
    import torch

    case = Case.draw(seed)
    write_corpus(case, seed)
    # A module has no keys to seed its dither, and refuses to resample with soxr.
    options = case.front | {"then": case.steps, "dither": 0, "resampler": "kaldi"}
    front, inputs = featkit.FrontEnd(**options), case.input_options
    featkit.extract_features("wav.scp", "all.ark", device="cpu", **options, **inputs)
    expected = table_of("all.ark")
    corpus = featkit.open_corpus("wav.scp", front=front, **inputs)
    clips = [torch.from_numpy(x.load()[0]) for x in corpus if x.key in expected]
    batch = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
    module = front.module(case.rate)
    features, frames = module(batch, torch.tensor([len(clip) for clip in clips]))
    computed = [rows[:count].numpy() for rows, count in zip(features, frames, strict=True)]
    assert_same(dict(zip(expected, computed, strict=True)), expected)
