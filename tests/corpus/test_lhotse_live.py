"""lhotse's `CutSet` itself as AUDIO, beside what lhotse loads from it."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from lhotse import CutSet
from lhotse.utils import fastcopy

import featkit
from featkit.training import AudioDataset, make_loader
from tests.support.random_cuts import (
    assert_loads_as_lhotse,
    assert_same_samples,
    random_cuts,
    write_sounds,
)


@pytest.fixture
def cuts(clips):
    mono, _ = write_sounds(clips)
    return CutSet.from_cuts(mono[:2] + mono[3:5])


def in_shar(cuts):
    Path("shar").mkdir()
    cuts.to_shar("shar", {"recording": "flac"}, shard_size=3)
    return CutSet.from_shar(in_dir="shar")


def from_manifest(cuts):
    cuts.to_file("cuts.jsonl.gz")
    return CutSet.from_jsonl_lazy("cuts.jsonl.gz")


def with_noise(cuts):
    noise = CutSet.from_cuts([cuts[0].drop_supervisions().move_to_memory()])
    return in_shar(cuts).mix(noise, snr=(5, 15), preserve_id="left").pad(2, preserve_id=True)


FORMS = {
    "eager": lambda cuts: cuts,
    "lazy": lambda cuts: from_manifest(cuts).filter(lambda cut: cut.id != "b").perturb_speed(1.1),
    "in memory": lambda cuts: CutSet.from_cuts(cut.move_to_memory() for cut in cuts),
    "a part in memory": lambda cuts: CutSet.from_cuts(
        [cuts[0].truncate(offset=0.5).move_to_memory()]
    ),
    "later in memory": lambda cuts: from_manifest(cuts).map(
        lambda cut: cut if cut.id == "a" else cut.move_to_memory()
    ),
    "from Shar": in_shar,
    "mixed in memory": with_noise,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_set_is_a_corpus_and_a_dataset(cuts, form):
    live = FORMS[form](cuts)
    wanted = list(live)
    if form == "mixed in memory":  # Its noise differs from pass to pass.
        live = live.map(lambda cut, same={x.id: x for x in wanted}: same[cut.id])
    assert_loads_as_lhotse(live, wanted)
    notes = [(cut.id, cut.supervisions[0].text, cut.supervisions[0].speaker) for cut in wanted]
    corpus = featkit.open_corpus(live)
    for _ in range(2):
        assert [(x.key, x.text, x.speaker) for x in corpus] == notes

    dataset = AudioDataset(live, sample_rate=16000)
    assert len(dataset) == len(wanted)
    for row in reversed(range(len(wanted))):
        assert (dataset[row]["key"], dataset[row]["text"]) == notes[row][:2]
        assert_same_samples(dataset[row]["samples"], wanted[row].load_audio()[0])


def test_random_mixes_in_memory_survive_a_pickle_and_workers(cuts):
    mixes = random_cuts([cut.move_to_memory() for cut in cuts], 12, seed=5)
    assert_loads_as_lhotse(mixes, mixes)
    assert featkit.open_corpus(mixes)[3].duration == mixes[3].num_samples / 16000
    dataset = pickle.loads(pickle.dumps(AudioDataset(mixes, sample_rate=16000)))
    served = {}
    for batch in make_loader(dataset, 4, num_workers=1):
        for key, samples, length in zip(batch["key"], *batch["samples"], strict=True):
            served[key] = samples[:length].numpy().copy()
    for cut in mixes:
        assert_same_samples(served[cut.id], cut.load_audio()[0])


def test_a_lazy_set_with_its_audio_is_read_as_the_loop_goes(cuts):
    passed = []
    endless_in_effect = in_shar(cuts).repeat(10**6).map(lambda cut: passed.append(cut.id) or cut)
    assert next(iter(featkit.open_corpus(endless_in_effect, jobs=1))).key == "a_repeat0"
    assert len(passed) < 1000


def test_fields_may_be_numpys_numbers_and_paths_and_stay_as_they_are(cuts):
    cut = fastcopy(cuts[0], start=np.float64(0.25), duration=np.float32(0.5), channel=np.int64(0))
    cut.recording.sources[0].source = Path("a.wav")
    Path("moved").mkdir()
    wanted = cut.recording.load_audio()[0, 4000:12000]
    Path("a.wav").rename("moved/a.wav")
    [utterance] = featkit.open_corpus(CutSet.from_cuts([cut]), audio_root="moved")
    np.testing.assert_array_equal(utterance.load()[0], wanted)
    assert cut.recording.sources[0].source == Path("a.wav")


def test_a_bad_cut_is_named_by_its_number(cuts):
    odd = CutSet.from_cuts([cuts[0], cuts[1].perturb_tempo(1.1)])
    with pytest.raises(featkit.DataError, match=r"<CutSet>:2: b_tp1\.1 has the transform Tempo"):
        featkit.open_corpus(odd)
    assert [x.key for x in featkit.open_corpus(odd, skip_bad=1)] == ["a"]


def test_a_set_without_end_is_refused(cuts):
    for endless in (cuts.repeat().shuffle(), CutSet.mux(cuts.repeat(), cuts)):
        with pytest.raises(featkit.UsageError, match="is repeated without end"):
            AudioDataset(endless, sample_rate=16000)
    assert len(AudioDataset(cuts.repeat(2), sample_rate=16000)) == 8
