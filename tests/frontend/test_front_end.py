"""`featkit.FrontEnd`."""

import doctest
import itertools
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from featkit._frontend.presets import PRESETS
from tests.support.files import ROOT, extract, run, write
from tests.support.oracles import need, program

pytestmark = pytest.mark.filterwarnings("ignore:.*cover no FFT bin")
PATH = "clips/spk1-utt1.wav"
same = np.testing.assert_array_equal


@pytest.mark.parametrize("preset", PRESETS)
def test_every_kind_of_audio_gives_the_commands_bits(clips, preset):
    front, samples = featkit.FrontEnd(preset), clips["spk1-utt1"]
    theirs = extract(preset=preset, device="cpu")["spk1-utt1"]
    soundfile.write("a b|.flac", samples, 16000)
    for audio in (PATH, Path(PATH), Path(PATH).read_bytes(), "a b|.flac"):
        same(front(audio, key="spk1-utt1"), theirs)
    for audio in (samples, samples / 32768, (samples / 32768).tolist()):
        same(front(audio, 16000, key="spk1-utt1"), theirs)
    assert front.columns == theirs.shape[1]


@pytest.mark.parametrize("preset", ["featkit", "whisper", "w2v-bert"])
def test_a_list_and_a_padded_batch_give_the_features_of_each_clip_alone(clips, preset):
    front, samples = featkit.FrontEnd(preset), clips["spk1-utt1"]
    alone = [front(samples), front(samples[:5000])]
    for ours, theirs in zip(front([PATH, samples[:5000]]), alone, strict=True):
        same(ours, theirs)
    batch = np.stack([np.resize(samples, 500_000)] * 2)  # It is wider than Whisper's window.
    features, frames = front(batch, lengths=[len(samples), 5000])
    for row, theirs in enumerate(alone):
        same(features[row, : frames[row]], theirs)
        assert not features[row, frames[row] :].any()
    assert front([]) == []


def test_samples_are_at_the_models_rate_unless_another_is_given(voice):
    front = featkit.FrontEnd("hifigan")
    assert (front.sample_rate, front.frame_rate) == (22050, pytest.approx(22050 / 256))
    assert len(front(voice)) == len(featkit.fbank(voice, preset="hifigan")) == len(voice) // 256
    assert len(front(voice[:16000], sample_rate=16000)) == 22050 // 256


@pytest.mark.parametrize("preset", PRESETS)
def test_a_printed_config_and_a_pickle_give_the_same_front_end(voice, preset):
    front = featkit.FrontEnd(preset, low_freq=33, seed=4)
    printed = run("fbank", f"--preset={preset}", "--low-freq=33", "--seed=4", "--print-config")
    for again in (
        featkit.FrontEnd.from_config(write("printed.conf", printed.stdout)),
        featkit.FrontEnd.from_config(write("own.conf", front.config())),
        pickle.loads(pickle.dumps(front)),
    ):
        assert again == front != featkit.FrontEnd(preset) and hash(again) == hash(front)
        same(again(voice), front(voice))


def test_sizes_in_milliseconds_and_in_samples_compare_equal():
    in_samples = featkit.FrontEnd(sample_frequency=16000, win_length=400, hop_length=160, n_fft=512)
    in_milliseconds = featkit.FrontEnd(sample_frequency=16000)
    assert in_samples == in_milliseconds and hash(in_samples) == hash(in_milliseconds)


@pytest.mark.parametrize("with_pitch", [False, True])
def test_front_ends_that_compare_equal_give_the_same_values(voice, with_pitch):
    # At 22,050 Hz, 25 ms are cut to 551 samples and 10 ms to 220. The pitch tracker cuts them anew.
    variants = [{}, {"win_length": 551}, {"hop_length": 220}, {"exact_pitch_frames": True}]
    fronts = [
        featkit.FrontEnd("kaldi", sample_frequency=22050, with_pitch=with_pitch, **options)
        for options in variants
    ]
    for one, other in itertools.combinations(fronts, 2):
        assert with_pitch or one == other
        if one == other:
            same(one(voice), other(voice))


def test_pickles_name_no_private_module():
    need("torch")
    front = featkit.FrontEnd("parakeet")
    for value in (front, front.module(), featkit.fbank, featkit.mfcc):
        assert b"featkit._" not in pickle.dumps(value)


def test_from_config_recognises_mfcc_by_options_or_file_name(voice):
    printed = write("a.conf", run("mfcc", "--print-config").stdout)
    same(featkit.FrontEnd.from_config(printed)(voice), featkit.mfcc(voice))
    kaldis = write("mfcc.conf", "--use-energy=false\n")
    assert featkit.FrontEnd.from_config(kaldis).columns == 13
    assert featkit.FrontEnd.from_config(kaldis, features="fbank").columns == 23


def test_a_pickle_of_version_1_loads(voice):
    front = pickle.loads((ROOT / "tests/data/front-end-v1.pkl").read_bytes())
    same(front(voice), featkit.fbank(voice, preset="whisper", num_mel_bins=128))


@pytest.mark.parametrize(
    ("name", "options"),
    [("v1-wenet", {}), ("v2", {"segment_rounding": "truncate-ends", "normalize_peak": 0.5})],
)
def test_a_stored_pickle_keeps_its_rounding_of_segments(name, options):
    front = pickle.loads((ROOT / f"tests/data/front-end-{name}.pkl").read_bytes())
    assert front == featkit.FrontEnd("wenet", **options)
    assert f"--segment-rounding={options.get('segment_rounding', 'truncate')}\n" in front.config()


def test_a_presets_config_rounds_segments_as_the_preset_does(clips):
    front = featkit.FrontEnd("wenet")
    assert front != featkit.FrontEnd() == featkit.FrontEnd("wenet", segment_rounding="nearest")
    segments = write("segments", "utt spk1-utt1 0.10004 0.5\n")  # It starts at sample 1,600.64.
    ours = extract(segments=segments, config=write("own.conf", front.config()))["utt"]
    same(ours, featkit.fbank(clips["spk1-utt1"][1600:7999]))


def test_the_bytes_of_any_file_give_what_its_path_does(clips):
    subprocess.run([program("ffmpeg"), "-v", "error", "-i", PATH, "a.m4a"], check=True)
    front = featkit.FrontEnd("whisper")
    same(front(Path("a.m4a").read_bytes()), front("a.m4a"))


def test_several_channels_are_mixed_chosen_or_warned_of(voice):
    soundfile.write("two.wav", np.stack([voice, voice[::-1]], 1), 16000)
    mean = (voice / 32768 + voice[::-1] / 32768) / 2
    same(featkit.FrontEnd(channel="mix")("two.wav"), featkit.fbank(mean))
    same(featkit.FrontEnd(channel=1)("two.wav"), featkit.fbank(voice[::-1]))
    with pytest.warns(UserWarning, match="two.wav has 2 channels"):
        same(featkit.FrontEnd()("two.wav"), featkit.fbank(voice))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda front: front("absent.wav"), "cannot read absent.wav: No such file"),
        (lambda front: front("touch ran |"), "cannot read touch ran"),
        (lambda front: front("clips"), "clips"),
        (lambda front: front(Path(PATH).read_bytes()[:-99]), "truncated"),
        (lambda front: front(b""), "empty"),
        (lambda front: front(None), "not NoneType"),
        (lambda front: front([PATH, "absent.wav"]), "item 1: cannot read absent.wav"),
        (lambda _: featkit.FrontEnd.from_config(write("a.json", "{}")), "from_model"),
        (lambda front: front(PATH, 8000), "is at 16000 Hz"),
        (lambda front: front(PATH, lengths=[1]), "not for a file"),
        (lambda front: front(np.full(9000, 3000.0)), "divide them by 32768"),
        (lambda _: featkit.FrontEnd("whisper", pad_to=1)(PATH), f"{PATH}: the audio is .* past"),
        (lambda _: featkit.FrontEnd("whisper", chunk=30), "chunk is an option of the commands"),
        (lambda _: featkit.FrontEnd("wisper"), "no preset 'wisper'"),
        (lambda _: featkit.FrontEnd(n_mels=80), "no option n_mels"),
        (lambda _: featkit.FrontEnd(features="lpc"), "must be one of fbank, mfcc"),
        (lambda _: featkit.FrontEnd.from_config("clips"), "no record of a front end"),
    ],
)
def test_misuse_names_its_cause(clips, call, cause):
    with pytest.raises(featkit.FeatkitError, match=cause):
        call(featkit.FrontEnd("whisper"))


@pytest.mark.parametrize("subject", [featkit.FrontEnd, featkit.FrontEnd.stream])
def test_the_docstring_examples_run(clips, subject):
    examples = doctest.DocTestParser().get_doctest(subject.__doc__, {}, "FrontEnd", None, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted and not result.failed
