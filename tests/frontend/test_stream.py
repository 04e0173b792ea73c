import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featkit

pytestmark = pytest.mark.filterwarnings("ignore:.*cover no FFT bin")
RESAMPLING = {"sample_frequency": 16000, "allow_upsample": True, "allow_downsample": True}
FRONT_ENDS = {
    "default": {},
    "dither": {"dither": 1, "snip_edges": False, "use_energy": True} | RESAMPLING,
    "mfcc": {"features": "mfcc", "frame_length": 10, "frame_shift": 31.1},
    "whisper": {"preset": "whisper", "dynamic_range": 0, "pad_to": 3},
    "dithered padding": {"preset": "espnet", "pad_to": 3, "dither": 0.01, "resampler": "kaldi"},
    "parakeet": {"preset": "parakeet", "subtract_mean": False, "unit_variance": "none"},
    "w2v-bert": {"preset": "w2v-bert", "subtract_mean": False, "unit_variance": "none"},
    "sparse": {"stack_frames": 2, "stack_shift": 5},
    "valid": {"preset": "espnet", "framing": "valid", "n_fft": 2048},
    **{name: {"preset": name} for name in ("espnet", "hifigan", "vocos", "ast", "funasr")},
}


@pytest.mark.parametrize("name", FRONT_ENDS)
@settings(max_examples=25)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 159, 160, 200]) | st.integers(0, 3000), max_size=7),
    rate=st.sampled_from([16000, 8000, 22050, 44100]),
)
def test_any_cutting_gives_the_bits_of_one_call(voice, name, sizes, rate):
    front, samples = featkit.FrontEnd(**FRONT_ENDS[name]), voice[2000:][: sum(sizes)]
    stream, pieces = front.stream(rate, key="utt"), np.split(samples, np.cumsum(sizes, dtype=int))
    pieces[1::2] = [piece / 32768 for piece in pieces[1::2]]
    ours = np.concatenate([*map(stream.accept, pieces), stream.finish()])
    try:
        whole = front(samples, rate, key="utt")
    except featkit.DataError:
        whole = np.empty((0, front.columns), np.float32)
    assert ours.shape == whole.shape and ours.tobytes() == whole.tobytes()


@pytest.mark.parametrize("name", ["dither", "espnet", "funasr"])
def test_a_stream_takes_one_sample_at_a_time(voice, name):
    front = featkit.FrontEnd(**FRONT_ENDS[name])
    stream = front.stream(11025)
    ours = [*map(stream.accept, voice[3000:6000, None]), stream.finish()]
    np.testing.assert_array_equal(np.concatenate(ours), front(voice[3000:6000], 11025))


def test_a_frame_comes_with_its_last_sample(voice):
    stream = featkit.FrontEnd().stream()
    counts = [len(stream.accept(piece)) for piece in np.split(voice[:560], [399, 400, 559])]
    assert counts == [0, 1, 0, 1]


def test_the_caller_may_use_its_buffer_again(voice):
    front, buffer, rows = featkit.FrontEnd("espnet"), np.empty(1000, np.float32), []
    stream = front.stream()
    for piece in voice[:8000].reshape(8, -1):
        rows.append(stream.accept(np.divide(piece, 32768, out=buffer)))
    np.testing.assert_array_equal(np.concatenate([*rows, stream.finish()]), front(voice[:8000]))


@pytest.mark.parametrize("name", ["dither", "parakeet", "funasr"])
def test_memory_stays_bounded(voice, name):
    stream = featkit.FrontEnd(**FRONT_ENDS[name]).stream(8000)
    stream.accept(voice)
    tracemalloc.start()
    for _ in range(300):
        stream.accept(voice[:8000])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 200_000  # of 19 MB of samples


@pytest.mark.parametrize(
    ("preset", "step"),
    [
        ("whisper", "dynamic_range"),
        ("librosa", "dynamic_range"),
        ("parakeet", "subtract_mean"),
    ],
)
def test_a_front_end_that_needs_the_whole_utterance_names_the_step(preset, step):
    with pytest.raises(featkit.UsageError, match=f"{step} needs the whole utterance"):
        featkit.FrontEnd(preset).stream()


def test_a_refused_piece_leaves_the_stream_as_it_was(voice):
    front = featkit.FrontEnd("espnet", pad_to=1)
    stream = front.stream()
    rows = [stream.accept(voice[:9000])]
    for piece in (voice[:7001], np.float32([np.nan]), np.zeros((9, 2), np.int16)):
        with pytest.raises(featkit.FeatkitError):
            stream.accept(piece)
    np.testing.assert_array_equal(np.concatenate([*rows, stream.finish()]), front(voice[:9000]))
    with pytest.raises(featkit.UsageError, match="finished"):
        stream.accept(voice[:1])
