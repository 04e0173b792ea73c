import random
import resource
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.files import extract, refusal, run, wav_bytes, write
from tests.support.kaldi import kaldi, read_ark
from tests.support.oracles import need
from tests.support.reference import reference_fbank
from tests.support.tolerance import assert_close


def random_segments(recordings, seconds, count):
    rng, times = random.Random(0), {}
    for i in range(count):
        start = round(rng.uniform(0, seconds - 1), rng.choice([2, 3, 5]))
        times[f"utt{i}"] = rng.choice(recordings), start, round(start + rng.uniform(0.2, 1), 3)
    write("segments", "".join(f"{key} {r} {a} {b}\n" for key, (r, a, b) in times.items()))
    return times


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_cuts_equal_extract_segments(voice, rate):
    samples = np.resize(voice, 10 * rate)
    soundfile.write("rec.wav", np.stack([samples, samples[::-1]], axis=1), rate)
    write("wav.scp", "rec rec.wav\n")
    times = random_segments(["rec"], 10, 60) | {"end": ("rec", 9, -1), "over": ("rec", 9, 10.49)}
    lines = [f"{key} rec {a} {b} {i % 2}\n" for i, (key, (_, a, b)) in enumerate(times.items())]
    write("segments", "".join(lines))
    kaldi("extract-segments", "scp:wav.scp", "segments", "ark:cut.ark")
    flags = ["--dither=0", "--num-mel-bins=40", f"--sample-frequency={rate}", "--snip-edges=false"]
    kaldi("compute-fbank-feats", *flags, "ark:cut.ark", "ark:kaldi.ark")
    run("fbank", *flags, "--segments=segments", "wav.scp", "out.ark")
    ours, theirs = read_ark("out.ark"), read_ark("kaldi.ark")
    assert list(ours) == list(theirs) == list(times)
    for key in ours:
        assert_close(ours[key], theirs[key])


def test_wenets_command_line_gives_what_its_script_computes(voice):
    need("torchaudio")
    import torch
    from torchaudio.compliance.kaldi import fbank

    samples = np.resize(voice, 80000)
    write("wav.scp", f"rec {write('rec.wav', wav_bytes(samples, 8000))}\n")
    times = random_segments(["rec"], 10, 40) | {"early": ("rec", 2.03, 3.0)}
    write("segments", "".join(f"{key} rec {a} {b}\n" for key, (_, a, b) in times.items()))
    line = "--num_mel_bins 80 --frame_length 25 --frame_shift 10 --dither 0 --segments segments"
    run("fbank", *line.split(), "--preset", "wenet", "wav.scp", "out.ark", "out.scp")
    ours = read_ark("out.ark")
    for key, (_, start, end) in times.items():
        cut = torch.tensor(samples[int(start * 8000) :][: int((end - start) * 8000)]).float()
        theirs = fbank(cut[None], num_mel_bins=80, energy_floor=0.0, sample_frequency=8000)
        assert_close(ours[key], theirs.numpy())


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "opus"])
@pytest.mark.parametrize("jobs", [1, 3])
def test_segments_in_any_order_equal_cuts_of_the_whole(voice, extension, jobs):
    whole = {}
    for shift, name in enumerate("abc"):
        form = {"format": "OGG", "subtype": "OPUS"} if extension == "opus" else {}
        soundfile.write(
            f"{name}.{extension}", np.resize(voice[shift * 999 :], 160000), 16000, **form
        )
        with soundfile.SoundFile(f"{name}.{extension}") as file:
            whole[name] = file.read() * 32768
    write("wav.scp", "".join(f"{name} {name}.{extension}\n" for name in whole))
    times = random_segments(list(whole), 10, 300)
    ours = extract(segments="segments", jobs=jobs)
    assert list(ours) == list(times)
    for key, (name, start, end) in times.items():
        cut = whole[name][int(start * 16000 + 0.5) : int(end * 16000 + 0.5)]
        assert_close(ours[key], reference_fbank(cut))


@pytest.mark.parametrize("jobs", [1, 4])
def test_each_command_runs_once_with_few_files_open(voice, jobs):
    # 100 recordings of 1 MB, all in use at once, are more than the memory budget.
    samples = np.resize(voice, 32 * 16000)
    write("rec.wav", wav_bytes(samples))
    names = [f"rec{i}" for i in range(100)]
    write("wav.scp", "".join(f"{name} echo {name} >> runs; cat rec.wav |\n" for name in names))
    times = random_segments(names, 32, 900)

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (60, 60))

    run("fbank", "--jobs", jobs, "--segments=segments", "wav.scp", "out.ark", preexec_fn=few_files)
    assert sorted(Path("runs").read_text().split()) == sorted({name for name, *_ in times.values()})
    ours = read_ark("out.ark")
    for key, (_, start, end) in times.items():
        cut = samples[int(start * 16000 + 0.5) : int(end * 16000 + 0.5)]
        np.testing.assert_array_equal(ours[key], featkit.fbank(cut))


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ("0 1.51", "ends at 1.51 s, but rec is 1.00 s long"),
        ("1.2 1.4", "starts at 1.20 s, but rec is 1.00 s long"),
        ("0.5 0.52", "has 320 samples, too few for one frame"),
        ("0 1 1", "has no channel 1"),
    ],
)
def test_a_segment_that_does_not_fit_is_refused_or_skipped(voice, times, cause):
    write("wav.scp", f"rec {write('rec.wav', wav_bytes(voice[:16000]))}\n")
    write("segments", f"good rec 0 0.03\nbad rec {times}\n")
    assert f"segments:2: bad {cause}" in refusal(segments="segments")
    assert list(extract(segments="segments", skip_bad=1)) == ["good"]


def test_the_least_segment_length_drops_what_kaldi_drops(clips):
    lines = [f"utt{i} spk1-utt1 {i / 100} {(i + 9 + i % 3) / 100}\n" for i in range(60)]
    write("segments", "".join(lines))
    kaldi("extract-segments", "scp:wav.scp", "segments", "ark:cut.ark")
    assert list(extract(segments="segments", min_segment_length=0.1)) == list(extract("cut.ark"))
