"""The adapters beside the extractors that they stand in for."""

import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit._engines.cpu import backend
from featkit.adapters import for_lhotse, for_transformers
from tests.support import libraries
from tests.support.definitions import assert_as_good
from tests.support.files import ROOT, store, wav_bytes, write
from tests.support.oracles import need

pytestmark = pytest.mark.filterwarnings("ignore")
RATES = [8000, 16000, 22050, 44100]
PADDED = {"padding": True, "return_attention_mask": True, "return_tensors": "pt"}
CALLS = {
    "whisper": [
        {"return_attention_mask": True, "return_tensors": "np"},
        {"padding": "longest", "return_attention_mask": True, "do_normalize": True},
        {"max_length": 8001, "return_tensors": "pt"},
    ],
    "parakeet": [PADDED, {"padding": "max_length", "max_length": 9000, "truncation": True}],
    "ast": [{"return_tensors": "pt"}],
    "w2v-bert": [PADDED, {"pad_to_multiple_of": 8, "do_normalize_per_mel_bins": False}],
    "speech2text": [PADDED, {"padding": "max_length", "max_length": 50, "truncation": True}],
}


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, fill = [], backend.fill
    monkeypatch.setattr(backend, "fill", lambda *given: [calls.append(1), fill(*given)])
    return calls


def assert_alike(ours, theirs):
    assert type(ours) is type(theirs) and list(ours) == list(theirs)
    for name in theirs:
        assert type(ours[name]) is type(theirs[name])
        for mine, other in zip(ours[name], theirs[name], strict=True):
            assert mine.dtype == other.dtype and mine.shape == other.shape
            if "mask" in name:
                np.testing.assert_array_equal(mine, other)
            else:
                assert_as_good(mine, np.asarray(other))


@pytest.mark.parametrize("preset", CALLS)
def test_an_adapted_extractor_gives_the_originals_results(voice, preset, kernel_calls):
    theirs = libraries.extractor(preset)
    ours = pickle.loads(pickle.dumps(for_transformers(theirs)))
    speech = voice / np.float32(32768)
    for audio in (speech[:7001], [speech[:12345], speech[3000:8000]]):
        for flags in ({}, *CALLS[preset]):
            kernel_calls.clear()
            assert_alike(*(x(audio, sampling_rate=16000, **flags) for x in (ours, theirs)))
            assert kernel_calls


@pytest.mark.parametrize(
    ("preset", "settings"), [("whisper", {"chunk_length": 1}), ("ast", {"max_length": 50})]
)
def test_an_adapted_extractor_truncates_as_the_original_does(voice, preset, settings):
    theirs, speech = libraries.extractor(preset, **settings), voice / np.float32(32768)
    assert_alike(*(x(speech, sampling_rate=16000) for x in (for_transformers(theirs), theirs)))


def test_an_adapted_extractor_is_saved_as_its_class_and_fits_a_processor():
    theirs = libraries.extractor("whisper", feature_size=128)
    import transformers

    ours = for_transformers(theirs)
    assert isinstance(ours, type(theirs))
    ours.save_pretrained("model")
    saved = json.loads(Path("model/preprocessor_config.json").read_text())
    assert saved == json.loads(theirs.to_json_string())
    processor = transformers.WhisperProcessor(theirs, transformers.WhisperTokenizer())
    assert type(for_transformers(processor).feature_extractor) is type(ours)
    assert processor.feature_extractor is theirs


def test_an_unknown_or_changed_class_is_refused(monkeypatch):
    theirs = libraries.extractor("whisper")
    import transformers

    with pytest.raises(featkit.DataError, match="is Wav2Vec2FeatureExtractor"):
        for_transformers(transformers.Wav2Vec2FeatureExtractor())
    monkeypatch.setattr(theirs, "mel_filters", theirs.mel_filters * 2)
    with pytest.raises(featkit.DataError, match="not the one that featkit knows"):
        for_transformers(theirs)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("preset", CALLS)
def test_short_and_odd_clips_at_any_rate_give_the_classs_results(voice, preset, rate):
    settings = {"whisper": {"chunk_length": 1}, "ast": {"max_length": 50}}.get(preset, {})
    theirs = libraries.extractor(preset, sampling_rate=rate, **settings)
    ours, speech = for_transformers(theirs), voice[4000:] / np.float32(32768)
    for count in (rate // 10 + 1, 7001):
        assert_alike(*(x(speech[:count], sampling_rate=rate) for x in (ours, theirs)))


# Each with whether featkit's kernel still runs. The class reads some of these at each call, and
# others only when it is made, so that changing them must change nothing.
CHANGES = [
    ("whisper", "hop_length", 200, True),
    ("whisper", "feature_size", 128, False),
    ("whisper", "chunk_length", 2, True),
    ("whisper", "n_samples", 32000, True),
    ("whisper", "dither", 0.01, False),
    ("whisper", "padding_value", 0.01, False),
    ("parakeet", "win_length", 320, True),
    ("parakeet", "hop_length", 80, True),
    ("parakeet", "preemphasis", 0.5, True),
    ("ast", "num_mel_bins", 64, True),
    ("ast", "sampling_rate", 8000, True),
    ("ast", "mean", 1.0, True),
    ("w2v-bert", "num_mel_bins", 40, False),
    ("w2v-bert", "window", np.hamming(400), False),
    ("w2v-bert", "stride", 1, False),
    ("speech2text", "num_mel_bins", 40, True),
    ("speech2text", "dither", 30.0, False),
]


@pytest.mark.parametrize(("preset", "name", "value", "is_fast"), CHANGES)
def test_an_adapted_extractor_follows_a_changed_attribute(
    voice, kernel_calls, preset, name, value, is_fast
):
    theirs, speech = libraries.extractor(preset), voice[:12345] / np.float32(32768)
    import torch

    def result(extractor):
        torch.manual_seed(0)
        return extractor(speech, sampling_rate=extractor.sampling_rate)

    ours = for_transformers(theirs)
    for each in (value, getattr(theirs, name)):  # and back again
        for extractor in (ours, theirs):
            setattr(extractor, name, each)
        assert_alike(result(ours), result(theirs))
        kernel_calls.clear()
        result(ours)
        assert bool(kernel_calls) == (is_fast or each is not value)


@pytest.mark.parametrize("preset", ["whisper", "parakeet", "w2v-bert"])
def test_an_adapted_extractor_follows_filters_that_are_changed_in_place(voice, preset):
    theirs, speech = libraries.extractor(preset), voice[:12345] / np.float32(32768)
    ours = for_transformers(theirs)
    ours.mel_filters[10:30] = theirs.mel_filters[10:30] = 1e-3
    assert_alike(*(x(speech, sampling_rate=16000) for x in (ours, theirs)))


@pytest.mark.slow
def test_both_adapters_can_be_sent_to_a_fresh_worker(voice):
    need("lhotse")
    import lhotse

    speech, whisper = voice / np.float32(32768), for_transformers(libraries.extractor("whisper"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_alike(pool.submit(whisper, speech).result(), whisper(speech))
        for ours in map(for_lhotse, (lhotse.Fbank(), featkit.FrontEnd("parakeet"))):
            there = pool.submit(ours.extract, speech, 16000).result()
            np.testing.assert_array_equal(there, ours.extract(speech, 16000))


@pytest.fixture
def cuts(clips):
    need("lhotse")
    import lhotse

    paths = sorted(Path("clips").iterdir())
    return lhotse.CutSet.from_cuts(lhotse.Recording.from_file(path).to_cut() for path in paths)


@pytest.mark.parametrize("kind", ["Fbank", "Mfcc"])
def test_a_copy_of_lhotses_extractor_gives_the_originals_results(cuts, kind, kernel_calls):
    import lhotse
    from lhotse.dataset import OnTheFlyFeatures

    theirs = getattr(lhotse, kind)(getattr(lhotse, f"{kind}Config")(num_filters=40, low_freq=60))
    ours = for_lhotse(theirs)
    assert ours.to_dict() == theirs.to_dict()
    (mine, counts), (other, expected) = (OnTheFlyFeatures(x)(cuts) for x in (ours, theirs))
    assert counts.tolist() == expected.tolist() and kernel_calls
    assert mine.shape == other.shape and (mine - other).abs().mean() < 3e-4


@pytest.mark.parametrize("preset", ["lhotse", "featkit", "espnet", "parakeet", "hifigan", "funasr"])
def test_lhotse_stores_validates_and_loads_any_front_ends_features(cuts, clips, preset):
    import lhotse
    from lhotse.dataset import OnTheFlyFeatures

    front = featkit.FrontEnd(preset)
    ours, cuts = for_lhotse(front), cuts.resample(front.sample_rate or 16000)
    ours.to_yaml("extractor.yaml")
    assert lhotse.FeatureExtractor.from_yaml("extractor.yaml").front == front
    stored = cuts.compute_and_store_features(ours, "feats", storage_type=lhotse.NumpyFilesWriter)
    lhotse.validate(stored, read_data=True)
    batch, counts = OnTheFlyFeatures(ours)(cuts)
    for row, cut in enumerate(stored):
        loaded, own = cut.load_features(), front(cut.load_audio()[0])
        assert abs(len(loaded) - len(own)) <= 2
        np.testing.assert_array_equal(loaded[: len(own)], own[: len(loaded)])
        np.testing.assert_array_equal(batch[row, : counts[row]], loaded)


def test_the_preset_for_lhotse_mixes_as_its_fbank_does(cuts):
    import lhotse

    mixed = []
    for name, own in enumerate([for_lhotse(featkit.FrontEnd("lhotse")), lhotse.Fbank()]):
        stored = cuts.compute_and_store_features(
            own, str(name), storage_type=lhotse.NumpyFilesWriter
        )
        mixed.append(stored[0].mix(stored[1], snr=10).load_features())
    assert_as_good(*mixed)


def test_for_lhotse_refuses_a_front_end_that_pads():
    need("lhotse")
    with pytest.raises(featkit.UsageError, match="pad_to=0"):
        for_lhotse(featkit.FrontEnd("whisper"))


def test_lhotse_gets_the_channel_that_was_chosen(voice):
    need("lhotse")
    both = np.stack([voice, voice[::-1]]) / np.float32(32768)
    for channel, samples in ((-1, both[0]), (1, both[1]), ("mix", both.mean(0))):
        front = featkit.FrontEnd("lhotse", channel=channel)
        np.testing.assert_array_equal(for_lhotse(front).extract(both, 16000), front(samples))


def test_no_more_than_two_frames_are_made_up_for_lhotse(voice):
    need("lhotse")
    with pytest.raises(featkit.UsageError, match="snip_edges=False"):
        for_lhotse(featkit.FrontEnd(frame_length=100)).extract(voice / np.float32(32768), 16000)


def lhotses(kind, **settings):
    need("lhotse")
    import lhotse

    return getattr(lhotse, kind)(getattr(lhotse, f"{kind}Config")(**settings))


def assert_as_lhotses(kind, mine, other):
    """MFCC's tolerance is that for Kaldi's: the lifter magnifies rounding."""
    if kind == "Fbank":
        assert_as_good(mine, other)
    assert mine.shape == other.shape and abs(mine - other).mean() < 3e-4


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("kind", ["Fbank", "Mfcc"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"window_type": "blackman"},
        {"window_type": "hamming", "frame_length": 0.032, "frame_shift": 0.0126},
        {"snip_edges": True},
        {"frame_shift": 0.03},
        {"dither": 0.01},
    ],
    ids=str,
)
def test_a_copy_gives_lhotses_values_for_any_hop_window_and_length(voice, kind, rate, settings):
    theirs = lhotses(kind, sampling_rate=rate, **settings)
    import torch

    ours, speech = for_lhotse(theirs), voice[4000:] / np.float32(32768)
    length, hop = (int(x * rate) for x in (theirs.config.frame_length, theirs.frame_shift))
    counts = [length, length + 1, 7001, *(9 * hop + hop // 2 + more for more in (-1, 0, 1))]
    for count in counts if "snip_edges" in settings else [length - 1, *counts]:
        results = []
        for extractor in (ours, theirs):
            torch.manual_seed(count)
            results.append(extractor.extract(speech[:count], rate))
        assert_as_lhotses(kind, *results)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("way", ["compute_and_store_features", "compute_and_store_features_batch"])
def test_lhotse_stores_the_same_features_through_a_copy(voice, rate, way, kernel_calls):
    # lhotse stores only what has a shift of whole samples. At both higher rates, that is 441.
    theirs = lhotses("Fbank", sampling_rate=rate, frame_shift=0.02 if rate == 22050 else 0.01)
    import lhotse

    counts = [rate // 50, rate // 10 + 1, 12345]
    paths = [write(f"{n}.wav", wav_bytes(voice[4000 : 4000 + n], rate)) for n in counts]
    cuts = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(path).to_cut() for path in paths)
    ours = for_lhotse(theirs)
    kernel_calls.clear()
    options = {"storage_type": lhotse.NumpyFilesWriter}
    options |= {"num_workers": 0} if "batch" in way else {}
    stored = [getattr(cuts, way)(x, str(id(x)), **options) for x in (ours, theirs)]
    assert kernel_calls and len(stored[0]) == len(counts)
    for mine, other in zip(*stored, strict=True):
        assert mine.features.type == other.features.type
        assert_as_good(mine.load_features(), other.load_features())


@pytest.mark.parametrize("of_front_end", [False, True])
def test_each_cut_gets_new_dither_which_lhotses_seed_repeats(of_front_end):
    theirs = lhotses("Fbank", dither=1e-3)
    import lhotse

    ours = for_lhotse(featkit.FrontEnd("lhotse", dither=1e-3) if of_front_end else theirs)
    paths = [write(f"{name}.wav", wav_bytes(np.zeros(16000, np.int16))) for name in "ab"]
    cuts = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(path).to_cut() for path in paths)

    def stored(extractor, folder):
        lhotse.utils.fix_random_seed(0)
        made = cuts.compute_and_store_features(
            extractor, folder, storage_type=lhotse.NumpyFilesWriter
        )
        return np.array([cut.load_features() for cut in made])

    first, expected = stored(ours, "first"), stored(theirs, "theirs")
    np.testing.assert_array_equal(stored(ours, "again"), first)
    assert first.mean() == pytest.approx(expected.mean(), abs=0.05)
    apart = abs(expected[0] - expected[1]).mean()
    assert abs(first[0] - first[1]).mean() == pytest.approx(apart, rel=0.1)
    batch = ours.extract_batch([np.zeros(16000, np.float32)] * 2, 16000)
    assert abs(batch[0] - batch[1]).mean() == pytest.approx(apart, rel=0.1)


def test_the_probe_refuses_a_changed_class_and_leaves_torchs_generator_alone():
    theirs = lhotses("Fbank", dither=1e-3)
    import torch

    state = torch.get_rng_state()
    for_lhotse(theirs)
    assert torch.equal(state, torch.get_rng_state())
    theirs.config.low_freq = 21  # lhotse's layer was made with 20, and keeps that.
    with pytest.raises(featkit.DataError, match="not the one that featkit knows"):
        for_lhotse(theirs)
    with pytest.raises(featkit.DataError, match=r"(?s)use_energy.*without the adapter"):
        for_lhotse(lhotses("Fbank", use_energy=True))


def test_for_lhotse_refuses_a_step_that_needs_a_key():
    need("lhotse")
    store("t.ark", {"a": np.eye(80, dtype="f4")})
    with pytest.raises(featkit.UsageError, match="one matrix for all"):
        for_lhotse(featkit.FrontEnd(then="transform-feats t.ark"))


def test_adapters_that_the_last_release_pickled_still_work(voice):
    plain, odd = lhotses("Fbank"), lhotses("Fbank", sampling_rate=44100)
    ast = libraries.extractor("ast", num_mel_bins=40, max_length=64)
    old = pickle.loads((ROOT / "tests/data/adapters-36994d7.pkl").read_bytes())
    speech = voice / np.float32(32768)
    for name in ("fbank", "front"):
        assert_as_good(old[name].extract(speech, 16000), plain.extract(speech, 16000))
    assert_as_good(for_lhotse(old["odd hop"]).extract(speech, 44100), odd.extract(speech, 44100))
    for bins in (40, 20):
        old["ast"].num_mel_bins = ast.num_mel_bins = bins
        assert_alike(*(x(speech, sampling_rate=16000) for x in (old["ast"], ast)))
