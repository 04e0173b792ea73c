"""Manifests that the real lhotse wrote, beside the audio that it loads from them."""

import json
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
from lhotse import CutSet, MonoCut, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.audio import AudioSource

import featkit
from tests.support.corpora import json_lines, with_lists
from tests.support.files import assert_same, extract, refusal, write
from tests.support.tolerance import assert_close


def features(cut, channel=0):
    return featkit.fbank(cut.load_audio()[channel], sample_rate=cut.sampling_rate)


@pytest.fixture
def recordings(clips):
    return RecordingSet.from_recordings(Recording.from_file(f"clips/{key}.wav") for key in clips)


@pytest.fixture
def supervisions(recordings):
    return SupervisionSet.from_segments(
        SupervisionSegment(
            f"{x.id}-{n}", x.id, start, 0.45678, text=f"words {n}", speaker=x.id[:4], language="en"
        )
        for x in recordings
        for n, start in enumerate([0, 0.51237])
    )


@pytest.fixture
def cuts(recordings, supervisions):
    return CutSet.from_manifests(recordings, supervisions).trim_to_supervisions().to_eager()


@pytest.fixture
def meeting(clips):
    """A file for each headset, of which the second has two channels."""
    sounds = [samples[:16000] for samples in clips.values()]
    soundfile.write("a.wav", sounds[0], 16000)
    soundfile.write("b.flac", np.stack(sounds[1:3], 1), 16000)
    sources = [AudioSource("file", [1], "a.wav"), AudioSource("command", [2, 4], "cat b.flac")]
    return Recording("meeting", sources, 16000, 16000, 1.0, channel_ids=[1, 2, 4]), sounds


def saved(manifest, name="cuts.jsonl.gz"):
    manifest.to_file(name)
    return name


@pytest.mark.parametrize("name", ["cuts.jsonl.gz", "cuts.json"])
def test_cuts_have_lhotses_samples_text_and_speakers(cuts, name):
    table, texts, speakers = with_lists(saved(cuts, name))
    assert_same(table, {cut.id: features(cut) for cut in cuts})
    assert texts == {cut.id: cut.supervisions[0].text for cut in cuts}
    assert speakers == {cut.id: cut.supervisions[0].speaker for cut in cuts}


def test_recordings_alone_and_with_supervisions(recordings, supervisions, cuts):
    assert_same(extract(saved(recordings, "r.jsonl")), extract("wav.scp"))
    wanted = with_lists(saved(cuts))
    table, *lists = with_lists("r.jsonl", segments=saved(supervisions, "s.jsonl.gz"))
    assert_same(table, wanted[0])
    assert lists == list(wanted[1:])
    assert list(extract("wav.scp", segments="s.jsonl.gz")) == list(table)
    assert "s.jsonl.gz holds supervisions" in refusal("s.jsonl.gz")
    assert "is itself only a stretch" in refusal(
        "cuts.jsonl.gz", segments=write("s", "a spk1-utt1-1 0 0.2")
    )


CHANGES = {
    "slower": lambda x: x.perturb_speed(0.9),
    "faster": lambda x: x.perturb_speed(1.1),
    "louder": lambda x: x.perturb_volume(2.5),
    "resampled": lambda x: x.resample(22050),
    "all": lambda x: x.perturb_speed(1.1).resample(8000).perturb_volume(0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_transforms_are_applied_as_lhotse_applies_them(recordings, supervisions, cuts, change):
    for manifest in (CHANGES[change](cuts).to_eager(), CHANGES[change](recordings)):
        table = extract(saved(manifest))
        assert len(table) == len(manifest)
        for item in manifest:
            assert_close(table[item.id], features(item))


def test_supervisions_of_a_perturbed_recording(cuts):
    recordings, supervisions, _ = (cuts := cuts.perturb_speed(0.9).to_eager()).decompose()
    table = extract(saved(recordings, "r.jsonl"), segments=saved(supervisions, "s.jsonl"))
    for cut in cuts:
        assert_close(table[cut.supervisions[0].id], features(cut))


def test_channels_keep_lhotses_numbers_over_several_files(meeting):
    recording, sounds = meeting
    wanted = [featkit.fbank(samples) for samples in sounds]
    name = saved(RecordingSet.from_recordings([recording]), "r.jsonl")
    assert_same(
        extract(name, channel="each"),
        {f"meeting-{n}": x for n, x in zip((1, 2, 4), wanted, strict=False)},
    )
    assert "has no channel 0" in refusal(name, channel=0)
    assert "is a command" in refusal(name, allow_commands=False)
    whole = recording.to_cut()
    cuts = [
        MonoCut("one", 0, 1, 4, recording=recording),
        whole.with_channels([1, 4]).with_id("two"),
    ]
    assert_close(extract(saved(CutSet.from_cuts(cuts[:1])))["one"], wanted[2])
    message = refusal(saved(CutSet.from_cuts(cuts)), channel="mix")
    assert "one is on channel 4, which contradicts --channel mix" in message
    table = extract(saved(CutSet.from_cuts(cuts[1:])), channel="mix")
    assert_close(table["two"], featkit.fbank((sounds[0] / 32768 + sounds[2] / 32768) / 2))
    heard = SupervisionSet.from_segments([SupervisionSegment("s", "meeting", 0, 1, channel=2)])
    assert_same(extract(name, segments=saved(heard, "s.jsonl")), {"s": wanted[1]})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.perturb_tempo(1.1), "has the transform Tempo"),
        (lambda x: x.reverb_rir(), "has the transform ReverbWithImpulseResponse"),
        (lambda x: x.perturb_tempo(1.1).pad(5), "has a track that has the transform Tempo"),
        (lambda x: x.mix(x).reverb_rir(), "has the transform ReverbWithImpulseResponse"),
        (lambda x: x.mix(x).normalize_loudness(-20), "has the transform LoudnessNormalization"),
    ],
)
def test_any_other_change_is_refused_by_name(cuts, change, cause):
    name = saved(CutSet.from_cuts([cuts[0], change(cuts[1]).with_id("odd")]))
    assert f"cuts.jsonl.gz:2: odd {cause}" in refusal(name)
    assert list(extract(name, skip_bad=1)) == [cuts[0].id]


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"sampling_rate": 8000}, "is at 8000 Hz by its manifest, but its audio at 16000 Hz"),
        ({"num_samples": 800}, "lasts 0.05 s by its manifest, but its audio is longer"),
        ({"num_samples": 10**6}, "ends at 62.50 s"),
        ({"sources": [{"type": "url", "channels": [0], "source": "s3://b/a.wav"}]}, "it is a URL"),
        ({"sources": [{"type": "memory", "channels": [0], "source": ""}]}, "the type 'memory'"),
    ],
)
def test_a_recording_must_be_what_its_manifest_says(recordings, stated, cause):
    assert cause in refusal(write("r.jsonl", json_lines([recordings[0].to_dict() | stated])))


def test_each_channel_has_its_own_supervisions(meeting):
    said = [
        SupervisionSegment(
            f"s{n}", "meeting", n / 10, 0.5, channel=n, text=f"on {n}", speaker=str(n)
        )
        for n in (1, 4)
    ]
    cut = meeting[0].to_cut()
    cut.supervisions = said
    name = saved(CutSet.from_cuts([cut]))
    _, texts, speakers = with_lists(name, channel="each", write_cuts="new.jsonl")
    assert texts == {"meeting-1": "on 1", "meeting-2": "", "meeting-4": "on 4"}
    assert list(speakers.values()) == ["1", "meeting-2", "4"]
    lhotse.validate(new := lhotse.load_manifest("new.jsonl"), read_data=True)
    assert [[x.channel for x in cut.supervisions] for cut in new] == [[1], [], [4]]
    for channel, text in [(-1, "on 1"), (4, "on 4"), ("mix", "on 1 on 4")]:
        assert with_lists(name, channel=channel)[1] == {"meeting": text}


def test_text_beyond_a_cut_and_a_mistyped_column_are_reported(cuts, caplog):
    with_lists(saved(cuts.cut_into_windows(0.2)))
    assert "goes beyond its audio" in caplog.text
    assert "no spkr, the --speaker-column" in refusal(
        saved(cuts), speaker_column="spkr", write_utt2spk="x"
    )


def test_new_cuts_name_the_audio_where_it_was_found(cuts, monkeypatch):
    saved(cuts)
    Path("below").mkdir()
    monkeypatch.chdir("below")
    extract("../cuts.jsonl.gz", write_cuts="new.jsonl")
    lhotse.validate(new := lhotse.load_manifest("new.jsonl"), read_data=True)
    assert all(cut.has_recording for cut in new)


def test_libriheavys_text_is_the_first_of_its_custom_texts(cuts):
    record = cuts[0].to_dict()
    record["supervisions"][0]["custom"] = {"texts": ["Book.", "ASR"], "asr": "other"}
    del record["supervisions"][0]["text"]
    name = write("c.jsonl", json_lines([record]))
    assert with_lists(name)[1] == {cuts[0].id: "Book."}
    assert with_lists(name, text_column="custom.asr")[1] == {cuts[0].id: "other"}
    assert with_lists(name, text_column="custom.texts.1")[1] == {cuts[0].id: "ASR"}


WRITTEN = {
    "lhotse's frames": {"snip_edges": False},
    "Kaldi's frames, compressed": {"compress": True},
    "speeds": {"speed": "0.9,1,1.1", "snip_edges": False},
    "pieces": {"chunk": 0.2},
    "parts": {"parts": 3, "speed": "1.1,1"},
    "padded": {"preset": "whisper"},
    "stacked": {"preset": "funasr"},
    "another rate": {"sample_frequency": 22050, "allow_upsample": True},
}


@pytest.mark.parametrize("how", WRITTEN)
@pytest.mark.parametrize("audio", ["cuts.jsonl.gz", "wav.scp"])
def test_lhotse_validates_and_loads_the_cuts_that_are_written(cuts, audio, how):
    saved(cuts)
    featkit.extract_fbank(audio, "x.JOB.ark", "x.scp", write_cuts="new.jsonl.gz", **WRITTEN[how])
    table, new = dict(featkit.read("x.scp")), lhotse.load_manifest("new.jsonl.gz")
    lhotse.validate(new, read_data=True)
    assert [cut.id for cut in new] == list(table)
    for cut in new:
        rows = table[cut.id][: cut.num_frames if how == "padded" else None]
        np.testing.assert_allclose(cut.load_features(), rows, rtol=0, atol=1e-5)


@pytest.mark.parametrize("snip_edges", [True, False])
def test_new_cuts_keep_their_supervisions_and_train(cuts, snip_edges):
    from lhotse.dataset import K2SpeechRecognitionDataset

    extract(saved(cuts), write_cuts="new.jsonl", speed="1,0.9", snip_edges=snip_edges)
    new, old = lhotse.load_manifest("new.jsonl"), cuts[1]
    [same], [slow] = new[old.id].supervisions, new[f"sp0.9-{old.id}"].supervisions
    assert (same.text, same.speaker, same.language) == ("words 1", "spk1", "en")
    assert (slow.text, slow.speaker, slow.id) == ("words 1", "sp0.9-spk1", f"sp0.9-{same.id}")
    audio = new[old.id].load_audio()
    np.testing.assert_array_equal(audio, old.load_audio()[:, : audio.shape[1]])
    assert K2SpeechRecognitionDataset()[new]["inputs"].shape[0] == len(new) == 16
    assert (
        json.loads(Path("new.jsonl").read_text().splitlines()[0])["features"]["storage_path"]
        == "out.ark:12"
    )
