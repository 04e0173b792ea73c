"""A channel that is silent while another has sound, and one that contradicts a line's own."""

import pickle
import subprocess

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.corpora import json_lines
from tests.support.encoding import ffmpeg, load, load_error
from tests.support.files import extract, refusal, run, wav_bytes, write
from tests.support.oracles import need, program
from tests.support.reference import reference_fbank
from tests.support.tolerance import assert_close

ON_THE_RIGHT = "is silent on channel 0, but has sound on channel 1"
CANCELLED = "has channels of opposite polarity, so their mix is silent"


def stereo(name, left, right):
    soundfile.write(name, np.stack([left, right], axis=1).astype(np.int16), 16000)
    return name


@pytest.fixture
def call(voice):
    """The left side speaks for two seconds, and then the right side."""
    turn, pause = np.resize(voice, 32000), np.zeros(32000, np.int16)
    write("wav.scp", f"call {stereo('call.flac', np.r_[turn, pause], np.r_[pause, turn])}\n")
    write("segments", "first call 0 2\nsecond call 2 4\n")
    return reference_fbank(turn), reference_fbank(pause)


@pytest.mark.parametrize("options", [{}, {"channel": 0}, {"speed": 0.9}, {"chunk": 1}])
def test_speech_on_the_right_only_is_refused(voice, options):
    message = refusal(stereo("a.wav", 0 * voice, voice), **options)
    assert ON_THE_RIGHT in message and "--channel 1" in message
    assert_close(extract("a.wav", channel=1)["a"], reference_fbank(voice))
    assert_close(extract("a.wav", channel="mix")["a"], reference_fbank(voice / 2))


@pytest.mark.parametrize("options", [{"channel": "mix"}, {"preset": "whisper"}])
def test_a_mix_of_opposite_polarities_is_refused(voice, options):
    message = refusal(stereo("a.wav", voice, -voice), **options)
    assert CANCELLED in message and "--channel 0" in message
    assert_close(extract("a.wav", channel=0)["a"], reference_fbank(voice))


@pytest.mark.parametrize("output", ["a.mp3", "a.m4a", "a.opus", "-c:a pcm_alaw a.wav", "a.flac"])
def test_what_a_codec_leaks_into_the_silent_channel_is_no_sound(voice, output):
    ffmpeg(f"-i {stereo('in.wav', 0 * voice, voice)} {output}")
    assert ON_THE_RIGHT in refusal(output.split()[-1])


def test_dither_and_a_constant_offset_are_no_sound(voice):
    write("in.wav", wav_bytes(voice))
    effects = ["remix", "1", "1v-1", "dcshift", "0.1", "dither"]
    subprocess.run([program("sox"), "-R", "in.wav", "a.wav", *effects], check=True)
    assert np.ptp(load("a.wav", channel="each").mean(axis=1)) > 0
    assert CANCELLED in refusal("a.wav", channel="mix")


def test_a_long_recording_is_judged_by_all_of_it(voice):
    right = np.resize(voice, 5_000_000)
    assert ON_THE_RIGHT in refusal(stereo("a.wav", 0 * right, right))
    stereo("a.wav", np.r_[0 * right[:-16000], voice[:16000]], right)
    assert_close(extract("a.wav")["a"][-50:], featkit.fbank(load("a.wav", channel=0))[-50:])


@pytest.mark.parametrize(("left", "right"), [(0, 0), (0.002, 0.002), (0.02, 1), (1, 0)])
def test_silence_on_all_channels_and_quiet_speech_are_read(voice, left, right):
    stereo("a.wav", left * voice, right * voice)
    assert_close(extract("a.wav")["a"], reference_fbank((left * voice).astype(np.int16)))


def test_the_other_sides_turn_is_refused_if_no_channel_is_named(call):
    message = refusal(segments="segments")
    assert f"segments:2: second {ON_THE_RIGHT}" in message and "fifth column" in message
    assert list(extract(segments="segments", skip_bad=1)) == ["first"]


def test_a_side_that_is_asked_for_may_be_silent_in_a_segment(call):
    speech, silence = call
    table = extract(segments="segments", channel=1)
    assert_close(table["first"], silence)
    assert_close(table["second"], speech)


def test_a_side_that_never_speaks_is_refused_in_each_segment(call, voice):
    stereo("call.flac", np.zeros(64000), np.resize(voice, 64000))
    assert f"segments:1: first {ON_THE_RIGHT}" in refusal(segments="segments", channel=0)


def test_each_channel_and_a_segments_own_may_be_silent(call, voice):
    speech, silence = call
    stereo("call.flac", np.zeros(32000), np.resize(voice, 32000))
    table = extract(channel="each")
    assert_close(table["call-0"], silence)
    assert_close(table["call-1"], speech)
    assert_close(extract(segments=write("segments", "a call 0 2 0\n"))["a"], silence)


def test_a_chunk_may_fall_in_a_pause(call):
    table = extract(chunk=2)
    assert_close(table["call-0000"], call[0])
    assert_close(table["call-0001"], call[1])


def test_inspect_reports_the_silent_channel(voice):
    result = run("inspect", stereo("a.wav", 0 * voice, voice), status=1)
    assert ON_THE_RIGHT in result.stdout.decode() + result.stderr


def test_load_audio_gives_a_silent_channel_only_by_its_number(voice):
    message = load_error(stereo("a.wav", 0 * voice, voice))
    assert message.startswith(f"a.wav: it {ON_THE_RIGHT}") and "channel=1" in message
    np.testing.assert_array_equal(load("a.wav", channel=0), 0 * voice)
    np.testing.assert_array_equal(load("a.wav", channel="each")[:, 1], voice / 32768)
    assert CANCELLED in load_error(stereo("a.wav", voice, -voice), channel="mix")


def test_a_front_end_refuses_a_silent_channel_of_a_file(voice):
    stereo("right.wav", 0 * voice, voice)
    for front in (featkit.FrontEnd(), featkit.FrontEnd(channel=0)):
        with pytest.raises(featkit.DataError, match=ON_THE_RIGHT):
            front("right.wav")
    with pytest.raises(featkit.DataError, match=CANCELLED):
        featkit.FrontEnd("whisper")(stereo("opposed.wav", voice, -voice))


@pytest.mark.parametrize("channel", [0, "mix"])
@pytest.mark.parametrize("options", [{}, {"speed": 0.9}, {"preset": "whisper"}])
def test_a_channel_that_contradicts_a_lines_own_is_refused(call, channel, options):
    cause = f"b is on channel 1, which contradicts --channel {channel}"
    write("segments", "b call 2 4 1\n")
    assert f"segments:1: {cause}" in refusal(segments="segments", channel=channel, **options)
    write("rows.jsonl", json_lines([{"id": "b", "wav": "call.flac", "channel": "B"}]))
    assert f"rows.jsonl:1: {cause}" in refusal("rows.jsonl", channel=channel, **options)
    write("own.conf", f"--channel={channel}\n")
    assert cause in refusal(segments="segments", config="own.conf", **options)


@pytest.mark.parametrize("options", [{}, {"channel": 1}, {"channel": -1}, {"channel": "each"}])
def test_a_channel_that_leaves_room_for_a_lines_own_is_no_contradiction(call, options):
    [features] = extract(segments=write("segments", "b call 2 4 1\n"), **options).values()
    assert_close(features, call[0])


def test_the_channel_of_a_preset_or_a_printed_config_is_only_a_default(call, voice):
    front = featkit.FrontEnd("whisper")
    write("segments", "b call 2 4 1\n")
    for options in ({"preset": "whisper"}, {"config": write("whisper.conf", front.config())}):
        features = extract(segments="segments", **options)["b"]
        np.testing.assert_allclose(features, front(np.resize(voice, 32000)), atol=1e-5)


def test_mono_audio_is_its_own_mix(voice):
    write("wav.scp", f"one {write('one.wav', wav_bytes(voice))}\n")
    table = extract(segments=write("segments", "a one 0 1 0\n"), channel="mix")
    assert_close(table["a"], reference_fbank(voice[:16000]))


def test_a_dataset_refuses_a_contradiction_also_after_pickling(call):
    need("torch")
    from featkit.training import AudioDataset

    write("segments", "b call 2 4 1\n")
    dataset = AudioDataset("wav.scp", featkit.FrontEnd(channel=0), segments="segments")
    for own in (dataset, pickle.loads(pickle.dumps(dataset))):
        with pytest.raises(featkit.DataError, match="contradicts channel=0"):
            own[0]


def test_a_dataset_refuses_a_silent_channel_but_a_crop_may_fall_in_a_pause(voice):
    need("torch")
    from featkit.training import AudioDataset

    front = featkit.FrontEnd()
    soundfile.write("right.wav", np.c_[0 * voice, voice], 16000)
    with pytest.raises(featkit.DataError, match=r"(?s)silent on channel 0.*channel=1"):
        AudioDataset("right.wav", front)[0]
    item = AudioDataset("right.wav", featkit.FrontEnd(channel=1))[0]
    np.testing.assert_array_equal(item["feats"], front(voice))
    right = np.resize(voice, 800_000)
    soundfile.write("late.wav", np.c_[np.r_[0 * right[8000:], voice[8000:16000]], right], 16000)
    item = AudioDataset("late.wav", front, crop=0.5, payload="samples")[0]
    assert item["end"] < 49.5 and not item["samples"].any()
