"""Features that the real lhotse stored, beside what its `load_features` gives."""

import gzip
import json
import os
import pickle
import random
import shutil
import sys
from pathlib import Path

import lhotse
import lilcom
import numpy as np
import pytest
from lhotse import CutSet, Fbank, FeatureSet, Mfcc, Recording, SupervisionSegment
from lhotse.features.io import KaldiWriter, LilcomChunkyWriter, LilcomFilesWriter, NumpyFilesWriter
from lhotse.shar import ArrayTarWriter

import featkit
from featkit.training import FeatureDataset, make_loader
from tests.support.corpora import json_lines
from tests.support.files import CLIPS, assert_same, clip_samples, refused, run, table_of, write
from tests.support.files import wav_bytes as wav_of

MANIFEST = "data/fbank/cuts.jsonl.gz"
ARCHIVE = "data/fbank/feats.lca"
WRITERS = [LilcomChunkyWriter, LilcomFilesWriter, NumpyFilesWriter, KaldiWriter]


@pytest.fixture
def audio_cuts():
    """Three short cuts, and one of 12.345 s, which is three of lilcom's pieces."""
    sounds = {path.stem: clip_samples(path) for path in sorted(CLIPS.iterdir())[:3]}
    sounds["spk3-long"] = np.resize(np.concatenate(list(sounds.values())), 197_520)
    cuts = []
    for key, samples in sounds.items():
        cut = Recording.from_file(write(f"{key}.wav", wav_of(samples))).to_cut()
        halves = [(0.10512, "one"), (cut.duration / 2, "two")]
        cut.supervisions = [
            SupervisionSegment(f"{key}-{word}", key, start, 0.45678, text=word, speaker=key[:4])
            for start, word in halves
        ]
        cuts.append(cut)
    return CutSet.from_cuts(cuts)


def stored(cuts, writer=LilcomChunkyWriter, extractor=None, path="data/fbank/feats"):
    """With relative paths, as icefall's recipes have them."""
    os.makedirs("data/fbank", exist_ok=True)
    lhotse.close_cached_file_handles()  # It keeps an scp open by its relative name.
    return cuts.compute_and_store_features(
        extractor or Fbank(), path, storage_type=writer, progress_bar=False
    )


@pytest.fixture
def cuts(audio_cuts):
    cuts = stored(audio_cuts)
    saved(cuts)
    return cuts


def saved(cuts, name=MANIFEST):
    (cuts if hasattr(cuts, "to_file") else CutSet.from_cuts(cuts)).to_file(name)
    return name


def loaded(cuts):
    return {cut.id: cut.load_features() for cut in cuts}


def assert_as_lhotse(source, cuts):
    ours, theirs = table_of(source), loaded(cuts)
    assert_same(ours, theirs)
    assert [x.dtype for x in ours.values()] == [x.dtype for x in theirs.values()]
    table = featkit.open_table(source)
    for key, matrix in theirs.items():
        assert table.shape(key) == matrix.shape
        np.testing.assert_array_equal(table.rows(key, -3), matrix[-3:])


def edited(change, name=MANIFEST):
    records = list(map(json.loads, gzip.decompress(Path(name).read_bytes()).splitlines()))
    change(records)
    return write(name, gzip.compress(json_lines(records).encode()))


def items_of(dataset):
    return {item["key"]: item for item in map(dataset.__getitem__, range(len(dataset)))}


# Values


@pytest.mark.parametrize("writer", WRITERS)
def test_whole_cuts_and_stretches_have_lhotses_values(audio_cuts, writer):
    cuts, rng = stored(audio_cuts, writer), random.Random(0)
    pieces = [*cuts, *cuts.trim_to_supervisions(), *cuts.cut_into_windows(0.735)]
    for number in range(60):
        cut = rng.choice(list(cuts))
        offset = round(rng.uniform(0, cut.duration - 0.05), 3)
        duration = rng.choice([None, round(rng.uniform(0.02, cut.duration - offset), 3)])
        pieces.append(cut.truncate(offset=offset, duration=duration).with_id(f"piece{number}"))
    pieces = [cut.with_id(f"{number}-{cut.id}") for number, cut in enumerate(pieces)]
    assert_as_lhotse(saved(pieces), pieces)


@pytest.mark.parametrize("seconds", [0.01, 0.05])
def test_a_cut_beyond_its_features_repeats_one_frame_and_no_more(cuts, seconds):
    longer = [lhotse.fastcopy(cut, duration=cut.duration + seconds) for cut in cuts]
    assert_as_lhotse(saved(longer), longer)


def test_features_that_start_within_their_recording(audio_cuts):
    cuts = stored(audio_cuts.trim_to_supervisions().to_eager())
    pieces = [cut.truncate(offset=0.105, preserve_id=True) for cut in cuts]
    assert_as_lhotse(saved(pieces, "cuts.json"), pieces)


def test_padded_and_mixed_cuts_have_lhotses_values(cuts):
    one, two, three, long = cuts
    mixes = [
        one.pad(3.333),
        one.pad(3.333, direction="left"),
        one.pad(num_frames=501, direction="both", pad_feat_value=-5),
        one.append(two),
        one.mix(two, offset_other_by=0.345, snr=10),
        long.truncate(offset=4.5, duration=1).mix(three, snr=-3).mix(two, snr=20).pad(4),
        one.pad(3, direction="left").mix(two, offset_other_by=0.002, snr=5),
        one.mix(two, offset_other_by=0.5, snr=10).truncate(offset=0.7),
        one.mix(two, offset_other_by=1.0, snr=10).truncate(offset=1.7),
        one.pad(4).tracks[1].cut,
    ]
    mixes = [cut.with_id(f"mix{number}") for number, cut in enumerate(mixes)]
    assert_as_lhotse(saved(mixes), mixes)
    featkit.convert(MANIFEST, "out.ark")
    assert_same(table_of("out.ark"), {k: x.astype("f4") for k, x in loaded(mixes).items()})
    assert FeatureDataset(MANIFEST).frames.tolist() == [cut.num_frames for cut in mixes]


def test_a_track_that_is_scaled_to_a_muted_reference(cuts):
    one, two, three, _ = cuts
    mix = one.mix(two, snr=10).mix(three, snr=3)
    mix.tracks[0].mute = mix.tracks[0].is_snr_reference = True
    assert_as_lhotse(saved([mix]), [mix])


def test_mfcc_can_be_padded_but_not_mixed(audio_cuts):
    one, two, *_ = stored(audio_cuts, extractor=Mfcc())
    assert_as_lhotse(saved([padded := one.pad(3)]), [padded])
    message = refused(featkit.convert, saved([one.mix(two).with_id("both")]), "out.ark")
    assert "both: it mixes features of the type 'kaldi-mfcc'" in message


@pytest.mark.parametrize("compression", ["lilcom", "numpy"])
def test_shar_as_a_folder_a_shard_or_a_live_set(cuts, compression):
    os.mkdir("shar")
    pieces = cuts.trim_to_supervisions().to_eager()
    pieces.to_shar("shar", {"features": compression}, shard_size=5, warn_unused_fields=False)
    theirs = list(CutSet.from_shar(in_dir="shar"))
    assert_as_lhotse("shar", theirs)
    assert_as_lhotse("shar/cuts.000001.jsonl.gz", theirs[5:])
    assert_as_lhotse("shar/features.000000.tar", theirs[:5])
    assert_as_lhotse("shar/cuts.*.jsonl.gz", theirs)
    assert_as_lhotse("shar/cuts.{000000..000001}.jsonl.gz", theirs)
    message = refused(featkit.compute_cmvn, "shar/cuts.{000000..999999}.jsonl.gz", "stats")
    assert "cannot read shar/cuts.000002.jsonl.gz" in message
    assert_as_lhotse(CutSet.from_shar(in_dir="shar"), theirs)
    assert featkit.pack("shar", "pack").stored_features == "lhotse's kaldi-fbank"

    tar = Path("shar/features.000001.tar")
    tar.write_bytes(tar.read_bytes()[:3000])
    assert f"{tar}: at byte" in refused(featkit.convert, "shar", "out.ark", skip_bad="all")
    tar.unlink()
    assert "Shar, which is not there" in refused(featkit.convert, "shar", "out.ark")


def test_a_folder_of_shar_that_has_lost_a_shard(cuts):
    os.mkdir("shar")
    cuts.to_shar("shar", {"features": "numpy"}, shard_size=1, warn_unused_fields=False)
    for path in Path("shar").glob("*.000001.*"):
        path.unlink()
    assert "'shar/cuts.*.jsonl.gz'" in refused(featkit.convert, "shar", "out.ark")
    assert len(table_of("shar/cuts.*.jsonl.gz")) == 3


def test_features_that_were_added_to_shar_later(audio_cuts, cuts):
    os.mkdir("shar")
    audio_cuts.to_shar("shar", {"recording": "wav"}, shard_size=4)
    with ArrayTarWriter("shar/features.%06d.tar", 4, "lilcom") as writer:
        for cut in cuts:
            writer.write(cut.id, cut.load_features(), cut.features)
    assert_as_lhotse("shar", CutSet.from_shar(in_dir="shar"))


def test_a_live_set_with_features_in_memory(cuts):
    in_memory = CutSet.from_cuts(cut.move_to_memory(load_audio=False) for cut in cuts)
    assert_as_lhotse(in_memory, in_memory)
    assert_same(dict(pickle.loads(pickle.dumps(featkit.open_table(in_memory)))), loaded(cuts))
    items = items_of(pickle.loads(pickle.dumps(FeatureDataset(in_memory))))
    assert_same({key: item["feats"] for key, item in items.items()}, loaded(cuts))
    assert featkit.pack(in_memory, "pack").stored_features
    assert featkit.compute_cmvn(in_memory, "stats", preset="lhotse").audio_seconds


def test_a_manifest_of_features(audio_cuts):
    *_, long = audio_cuts
    with LilcomChunkyWriter("feats") as writer:
        whole = Fbank().extract_from_recording_and_store(long.recording, writer)
        of_cut = long.truncate(offset=5).compute_and_store_features(Fbank(), writer).features
    features = [whole, lhotse.fastcopy(of_cut, recording_id=long.id), of_cut]
    ours = table_of(saved(FeatureSet(features), "feats.jsonl.gz"))
    keys = ["spk3-long", "spk3-long-000005000", "features-3"]
    assert_same(ours, {key: x.load() for key, x in zip(keys, features, strict=True)})


@pytest.mark.parametrize(
    "options", [{}, {"compress": True}, pytest.param({"preset": "whisper"}, marks=pytest.mark.slow)]
)
def test_featkits_own_cuts_read_back_with_their_front_end(audio_cuts, options):
    featkit.extract_fbank(saved(audio_cuts, "in.jsonl"), "a.ark", write_cuts="a.jsonl", **options)
    assert_as_lhotse("a.jsonl", CutSet.from_file("a.jsonl"))
    report = featkit.inspect("a.jsonl")
    assert report["front_end"]["config"] == featkit.inspect("a.ark")["front_end"]["config"]
    assert (report["padding_frames"], report["problems"]) == (0, [])
    message = refused(featkit.convert, "a.jsonl", "a.ark", error=featkit.FeatkitError)
    assert "a.ark" in message and "input" in message


def test_cuts_are_refused_once_their_archive_has_other_options(audio_cuts):
    audio = saved(audio_cuts, "in.jsonl")
    featkit.extract_fbank(audio, "a.ark", write_cuts="old.jsonl")
    featkit.extract_fbank(audio, "a.ark", write_cuts="new.jsonl", low_freq=300)
    assert "old.jsonl is out of date" in refused(featkit.convert, "old.jsonl", "b.ark")
    assert_as_lhotse("new.jsonl", CutSet.from_file("new.jsonl"))


def test_a_root_for_the_audio_does_not_ask_for_new_features(cuts):
    message = refused(featkit.pack, MANIFEST, "pack", audio_root=".", error=featkit.UsageError)
    assert "add --features fbank" in message
    assert not featkit.pack(MANIFEST, "pack", audio_root=".", features="fbank").stored_features


# Commands and datasets


def test_pack_and_the_dataset_need_no_lists(cuts):
    assert "stored features: lhotse's kaldi-fbank" in run("pack", MANIFEST, "pack").stderr
    for source in (MANIFEST, "pack"):
        dataset = FeatureDataset(source)
        assert dataset.label_ids == {"spk1": 0, "spk2": 1, "spk3": 2}
        items = items_of(dataset)
        for cut in cuts:
            item = items[cut.id]
            np.testing.assert_array_equal(item["feats"], cut.load_features())
            assert (item["text"], item["label"]) == ("one two", dataset.label_ids[cut.id[:4]])


@pytest.mark.slow
def test_a_loader_with_workers_serves_every_cut(cuts):
    loader = make_loader(FeatureDataset(MANIFEST), batch_size=2, num_workers=1)
    assert sorted(key for batch in loader for key in batch["key"]) == sorted(cuts.ids)


def test_cmvn_takes_the_stored_features(cuts):
    assert featkit.compute_cmvn(MANIFEST, "stats").stored_features == "lhotse's kaldi-fbank"
    rows = np.concatenate(list(loaded(cuts).values())).astype("f8")
    statistics = table_of("stats")["stats"]
    np.testing.assert_allclose(statistics[0], [*rows.sum(0), len(rows)], rtol=1e-6)


@pytest.mark.parametrize("direction", ["right", "left", "both"])
def test_padding_at_either_end_is_not_taken_for_speech(cuts, direction):
    def statistics_of(source):
        featkit.compute_cmvn(source, "stats")
        return table_of("stats")["stats"]

    padded = [cut.pad(num_frames=2000, direction=direction, preserve_id=True) for cut in cuts]
    featkit.convert(saved(padded, "padded.jsonl"), "copy.ark", "copy.scp")
    featkit.pack("padded.jsonl", "pack")
    rows = np.concatenate(list(loaded(padded).values())).astype("f8")
    rows = rows[rows.max(axis=1) > -20]  # lhotse pads with -23.
    for source in ("padded.jsonl", "copy.scp", "pack"):
        np.testing.assert_allclose(statistics_of(source)[0], [*rows.sum(0), len(rows)], rtol=1e-6)

    key, matrix = padded[0].id, padded[0].load_features()
    is_audio = matrix.max(axis=1) > -20
    featkit.convert("padded.jsonl", "fewer.ark", then="subsample-feats --n=3", keys=write("k", key))
    assert statistics_of("fewer.ark")[0, -1] == is_audio[::3].sum()
    featkit.slice_features("padded.jsonl", write("segments", f"a {key} 1 -1"), "slice.ark")
    assert statistics_of("slice.ark")[0, -1] == is_audio[100:].sum()

    for name, source in (("plain.ark", MANIFEST), ("padded.ark", "padded.jsonl")):
        featkit.compute_vad(source, name, vad_energy_threshold=0, vad_energy_mean_scale=1)
    voiced = featkit.load("padded.ark", key)
    assert voiced.any() and not voiced[~is_audio].any()
    np.testing.assert_array_equal(voiced[is_audio], featkit.load("plain.ark", key))


def test_a_cut_that_is_only_padding(cuts):
    silence = cuts[0].pad(4).tracks[1].cut
    message = refused(featkit.compute_cmvn, saved([cuts[0], silence]), "stats")
    assert silence.id in message and "nothing but padding" in message
    featkit.compute_vad(MANIFEST, "vad.ark", vad_energy_threshold=-30)
    assert featkit.load("vad.ark", silence.id).tolist() == [0] * silence.num_frames
    assert FeatureDataset(MANIFEST)[1]["feats"].shape == (silence.num_frames, 80)


@pytest.mark.slow
def test_cmvn_and_pack_compute_features_if_a_front_end_is_named(cuts):
    assert "computed from the audio" in run("cmvn", "--num-mel-bins=40", MANIFEST, "other").stderr
    assert featkit.load("other").shape == (2, 41)
    assert featkit.pack(MANIFEST, "pack", preset="lhotse").audio_seconds


@pytest.mark.parametrize("position", [0, 3])
def test_cuts_of_which_only_some_have_features(cuts, position):
    some = [cut.drop_features() if n == position else cut for n, cut in enumerate(cuts)]
    cause = f"{MANIFEST}:{position + 1}: {some[position].id}: it has no stored features"
    assert cause in refused(featkit.compute_cmvn, saved(some), "stats")
    assert cause in refused(featkit.pack, MANIFEST, "pack")
    assert cause in refused(FeatureDataset, MANIFEST)
    assert featkit.pack(MANIFEST, "pack", skip_bad=1).utterances == 3
    assert featkit.compute_cmvn(MANIFEST, "stats", preset="lhotse").utterances == 4


def test_cuts_with_no_features_are_not_a_table(audio_cuts):
    message = refused(featkit.convert, saved(audio_cuts, "cuts.jsonl.gz"), "out.ark")
    assert "cuts.jsonl.gz" in message and "AUDIO" in message


def test_cuts_in_a_data_directory_do_not_take_its_place(cuts):
    featkit.convert(MANIFEST, "a.ark", "data/fbank/feats.scp", keys=write("keys", "spk3-long\n"))
    assert list(table_of("data/fbank")) == ["spk3-long"]


def test_a_cut_with_two_speakers_has_no_label(cuts, caplog):
    edited(lambda records: records[1]["supervisions"][0].update(speaker="another"))
    assert "--speaker-column none" in refused(featkit.pack, MANIFEST, "pack")
    assert featkit.pack(MANIFEST, "pack", speaker_column="none").stored_features
    for source in ("pack", MANIFEST):
        assert FeatureDataset(source)[0].keys() & {"text", "label"} == {"text"}
    assert "1 of 4 records have no label" in caplog.text


def test_another_field_as_the_text(cuts):
    for cut in cuts:
        cut.supervisions = [lhotse.fastcopy(cut.supervisions[0], text=None)]
        cut.supervisions[0].custom = {"texts": ["Book.", "IS\nSPOKEN"]}
    assert FeatureDataset(saved(cuts))[0]["text"] == "Book."
    featkit.pack(MANIFEST, "pack", text_column="custom.texts.1")
    assert FeatureDataset("pack")[0]["text"] == "IS SPOKEN"
    message = refused(featkit.pack, MANIFEST, "other", text_column="texts")
    assert "no cut has a text in the field texts" in message


def test_a_text_with_words_from_beyond_its_cut_gets_a_warning(cuts, caplog):
    featkit.pack(saved(cuts.pad(duration=20)), "whole")
    featkit.convert(saved([cuts[0].truncate(duration=0.3, preserve_id=True)]), "out.ark")
    assert not caplog.text
    featkit.pack(MANIFEST, "cut_short")
    assert caplog.text.count("the text of spk1-utt1, and of any like it, goes beyond") == 1


def test_the_frame_shift_comes_from_the_manifest(audio_cuts):
    cuts = stored(audio_cuts, extractor=Fbank(lhotse.FbankConfig(frame_shift=0.02)))
    write("segments", "word spk3-long 9.5 10.5\n")
    featkit.slice_features(saved(cuts), "segments", "word.npy")
    theirs = cuts["spk3-long"].truncate(offset=9.5, duration=1).load_features()
    np.testing.assert_array_equal(np.load("word.npy"), theirs)
    featkit.convert(MANIFEST, "out.ark")
    for source in (MANIFEST, "out.ark"):
        report = featkit.inspect(source)
        assert (report["kind"], report["frame_rate"], report["problems"]) == ("features", 50, [])


def test_inspect_reads_the_audio_on_request(cuts):
    featkit.convert(MANIFEST, "a.ark", "data/feats.scp")
    write("data/wav.scp", "".join(f"{cut.id} {cut.id}.wav\n" for cut in cuts))
    for source in (MANIFEST, "data"):
        assert featkit.inspect(source)["kind"] == "features"
        report = featkit.inspect(source, audio=True)
        assert (report["kind"], report["utterances"]) == ("audio", 4)
    assert json.loads(run("inspect", "--audio", "--json", MANIFEST).stdout)["kind"] == "audio"


@pytest.mark.slow
def test_vad_and_kaldis_programs(cuts):
    featkit.convert(MANIFEST, "copy.ark")
    for source in (MANIFEST, "copy.ark"):  # Kaldi's threshold would find no voice at all.
        assert "--vad-energy-threshold" in refused(featkit.compute_vad, source, "vad.ark")
        featkit.compute_vad(source, "vad.ark", vad_energy_threshold=0, vad_energy_mean_scale=1)
        expected = {key: x[:, 0] > x[:, 0].mean() for key, x in loaded(cuts).items()}
        assert_same(table_of("vad.ark"), expected)
    run("kaldi", "copy-feats", f"scp:{MANIFEST}", "ark:kaldi.ark")
    assert_same(table_of("kaldi.ark"), loaded(cuts))


# Paths


@pytest.mark.parametrize("writer", WRITERS)
def test_relative_paths_are_found_from_any_folder(audio_cuts, writer, tmp_path, monkeypatch):
    cuts = stored(audio_cuts, writer)
    saved(cuts)
    theirs = loaded(cuts)
    monkeypatch.chdir(CLIPS)
    assert_same(table_of(tmp_path / MANIFEST), theirs)


def test_a_corpus_that_has_moved(audio_cuts, caplog):
    cuts = stored(audio_cuts, path=os.path.abspath("data/fbank/feats"))
    saved(cuts)
    theirs = loaded(cuts)
    os.rename("data/fbank", "moved")
    assert_same(table_of("moved/cuts.jsonl.gz"), theirs)
    assert "moved/feats.lca is read in its place" in caplog.text

    shutil.move("moved/cuts.jsonl.gz", "data")
    message = refused(featkit.convert, "data/cuts.jsonl.gz", "out.ark")
    assert "feats.lca: No such file" in message and "--relocate" in message
    relocate = {os.path.abspath("data/fbank"): "moved"}
    featkit.convert("data/cuts.jsonl.gz", "out.ark", relocate=relocate)
    assert_same(table_of("out.ark"), theirs)


def test_an_archive_that_changes_under_an_open_table(audio_cuts, cuts):
    table = featkit.open_table(MANIFEST)
    stored(audio_cuts.perturb_volume(0.5).to_eager())
    with pytest.raises(featkit.DataError, match="changed while it was being read"):
        table["spk3-long"]


# What is refused


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"storage_type": "lilcom_hdf5"}, "stored as HDF5 (lilcom_hdf5)"),
        ({"storage_type": "lilcom_url"}, "stored as lilcom_url"),
        ({"storage_path": "s3://bucket/feats.lca"}, "at the URL s3://bucket/feats.lca"),
        ({"num_features": 40}, "and the manifest says (158, 40)"),
        ({"start": 0.5}, "it starts at 0 s, and its features at 0.5 s"),
        ({"storage_key": "0,99999999999"}, "truncated"),
    ],
)
def test_a_cut_that_cannot_be_read_is_a_bad_utterance(cuts, fields, cause):
    edited(lambda records: records[0]["features"].update(fields))
    message = refused(featkit.convert, MANIFEST, "out.ark")
    assert f"{MANIFEST}:1: spk1-utt1" in message and cause in message
    assert featkit.convert(MANIFEST, "out.ark", skip_bad=1).utterances == 3


def test_malformed_records_are_refused_together(cuts):
    def damage(records):
        records[0]["features"]["frame_shift"] = 0
        records[1]["features"]["storage_key"] = "abc"
        records[3]["id"] = records[2]["id"]

    message = refused(featkit.convert, edited(damage), "out.ark", skip_bad="all")
    assert "3 problems" in message and all(f"{MANIFEST}:{n}: " in message for n in (1, 2, 4))


def test_a_command_in_a_manifest_runs_only_if_that_is_allowed(cuts):
    featkit.convert(MANIFEST, "npy:arrays")
    write("x.scp", "x touch ran; cat arrays/spk1-utt1.npy |\n")
    storage = {"storage_type": "kaldiio", "storage_path": "x.scp", "storage_key": "x"}
    edited(lambda records: records[0]["features"].update(storage))
    assert "--allow-commands" in refused(featkit.convert, MANIFEST, "a.ark", allow_commands="lists")
    assert featkit.inspect(MANIFEST)["commands_not_run"] == 1 and not os.path.exists("ran")
    assert_same(table_of(MANIFEST, allow_commands=True), loaded(cuts))


def test_without_the_extra(cuts, monkeypatch):
    monkeypatch.setitem(sys.modules, "lilcom", None)
    message = refused(featkit.pack, MANIFEST, "pack", skip_bad="all", error=featkit.UsageError)
    assert "pip install '.[lilcom]'" in message


def test_endless_padding(cuts):
    message = refused(featkit.convert, saved(cuts.pad(duration=1e7)), "out.ark")
    assert "and the most is 33554432 values" in message


def test_an_archive_of_lilcom_is_no_table_without_its_cuts(cuts):
    assert "Give the cuts" in refused(featkit.convert, ARCHIVE, "out.ark")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"\0" + data, "no lilcom data starts at byte"),
        (lambda data: data[:-2000] + bytes(2000), "does not end where its values do"),
        (lambda data: data[:2] + bytes(8) + data[10:], "impossible header"),
    ],
)
def test_a_damaged_archive(cuts, damage, cause, capfd):
    write(ARCHIVE, damage(Path(ARCHIVE).read_bytes()))
    message = refused(featkit.convert, MANIFEST, "out.ark", "out.scp")
    assert ARCHIVE in message and cause in message
    assert cause in str(featkit.inspect(MANIFEST)["problems"])
    assert capfd.readouterr().err == ""


def test_a_small_file_that_claims_a_huge_matrix(audio_cuts, monkeypatch):
    cut, *_ = stored(audio_cuts, LilcomFilesWriter)
    path = write(
        f"data/fbank/feats/{cut.features.storage_key}", lilcom.compress(np.zeros((999, 80)))
    )
    assert "its shape is (999, 80)" in refused(featkit.convert, saved([cut]), "out.ark")
    monkeypatch.setattr("featkit._limits.LILCOM_BYTES", 10_000)
    message = refused(featkit.convert, MANIFEST, "out.ark")
    assert path in message and "claims the shape (999, 80)" in message


def test_any_damaged_byte_of_a_header_is_refused_or_read_as_lilcom_reads_it(audio_cuts, capfd):
    cut, *_ = stored(audio_cuts.truncate(0.1, "start").to_eager(), LilcomFilesWriter)
    saved([cut])
    path = Path("data/fbank/feats", cut.features.storage_key)
    data, refusals = path.read_bytes(), 0
    for bit in range(8 * 16):
        damaged = (int.from_bytes(data, "little") ^ 1 << bit).to_bytes(len(data), "little")
        path.write_bytes(damaged)
        try:
            ours = featkit.load(MANIFEST)
        except featkit.DataError as error:
            refusals += str(path) in str(error)
        else:
            np.testing.assert_array_equal(ours, lilcom.decompress(damaged))
    assert refusals > 64 and capfd.readouterr().err == ""
