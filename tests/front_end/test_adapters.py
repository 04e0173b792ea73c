"""The adapters beside the extractors that they stand in for."""

import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit._features.cpu import backend
from featkit.adapters import for_lhotse, for_transformers
from tests.support import libraries
from tests.support.definitions import assert_as_good
from tests.support.oracles import need

pytestmark = pytest.mark.filterwarnings("ignore")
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
def test_the_same_calls_give_the_same_results(voice, preset, kernel_calls):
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
def test_it_truncates_where_its_class_does(voice, preset, settings):
    theirs, speech = libraries.extractor(preset, **settings), voice / np.float32(32768)
    assert_alike(*(x(speech, sampling_rate=16000) for x in (for_transformers(theirs), theirs)))


def test_it_is_saved_as_its_class_and_a_processor_takes_it():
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


@pytest.mark.slow
def test_both_go_into_a_fresh_worker(voice):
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
def test_a_copy_of_lhotses_own_gives_its_results(cuts, kind, kernel_calls):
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


def test_lhotse_gets_no_padded_features():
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
