"""Hugging Face datasets as `datasets` writes them and holds them, beside its own reader."""

import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

import featkit
from featkit import FrontEnd, UsageError
from featkit.training import AudioDataset
from tests.support.corpora import expected, with_lists
from tests.support.files import (
    assert_same,
    extract,
    refusal,
    refused,
    run,
    table_of,
    wav_bytes,
    write,
)
from tests.support.hugging_face import (
    as_its_owner_reads,
    cells_of,
    dataset_of,
    features_at_random,
    make_dataset,
)
from tests.support.oracles import need

need("datasets")
import datasets  # noqa: E402

FRONT = FrontEnd()


def saved(dataset, name="saved"):
    dataset.save_to_disk(name, num_shards=min(2, len(dataset)))
    return name


def as_parquet(dataset):
    os.mkdir("data")
    for number in (0, 1):
        dataset.shard(2, number).to_parquet(f"data/train-{number:05d}-of-00002.parquet")
    return "data"


FORMS = {
    "live": lambda dataset: dataset,
    "saved": saved,
    "parquet": as_parquet,
    "iterable": lambda dataset: dataset.to_iterable_dataset(),
}
EVERY_FORM = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def looped(audio, **options):
    corpus = featkit.open_corpus(audio, **options)
    return {utterance.key: FRONT(*utterance.load()) for utterance in corpus}


@EVERY_FORM
def test_every_form_gives_what_its_owner_reads(clips, form):
    features, texts = as_its_owner_reads(dataset := dataset_of(clips, sampling_rate=16000))
    table, our_texts, speakers = with_lists(audio := form(dataset))
    assert_same(table, features)
    assert our_texts == texts and speakers == {key: key[:4] for key in clips}
    assert_same(looped(audio), features)
    summary = featkit.extract_fbank(audio, "out.ark")
    assert summary.dialect == "Hugging Face" and dict(summary.columns)["key"] == "audio.path"


def test_a_saved_dataset_is_its_state_and_not_its_folder(clips):
    loaded = datasets.load_from_disk(saved(dataset_of(clips)))
    loaded.map(lambda text: {"more": text}, input_columns="text").shuffle(0)
    assert len(list(Path("saved").glob("cache-*.arrow"))) == 2
    state = json.loads(Path("saved/state.json").read_text())
    write("saved/state.json", json.dumps(state | {"_data_files": state["_data_files"][::-1]}))
    features, _ = as_its_owner_reads(datasets.load_from_disk("saved"))
    assert list(features) != list(clips)
    assert_same(extract("saved"), features)
    assert featkit.inspect("saved")["utterances"] == 4
    assert featkit.compute_cmvn("saved", "cmvn").utterances == 4
    assert featkit.pack("saved", "pack").utterances == 4
    for pattern in ("saved/data-*.arrow", "saved/data-{00000..00001}-of-00002.arrow"):
        assert_same(extract(pattern), expected(clips))


def test_one_of_several_splits_must_be_named(clips):
    splits = datasets.DatasetDict(
        train=dataset_of(list(clips)[:3]), test=dataset_of(list(clips)[3:])
    )
    splits.save_to_disk("both")
    assert "both has the splits train, test\n  Name one, as in both/train." in refusal("both")
    assert "has the splits train, test" in refused(featkit.inspect, "both")
    assert list(extract("both/train")) == list(clips)[:3]
    assert "dataset['train']" in refused(featkit.open_corpus, splits, error=UsageError)
    datasets.DatasetDict(test=splits["test"]).save_to_disk("one")
    assert list(extract("one")) == list(clips)[3:]


@pytest.mark.slow
def test_the_cache_of_load_dataset_has_splits_too(clips):
    for split, keys in {"train": list(clips)[:3], "test": list(clips)[3:]}.items():
        dataset_of(keys).to_parquet(f"{split}.parquet")
    files = {split: f"{split}.parquet" for split in ("train", "test")}
    loaded = datasets.DatasetDict.from_parquet(files, cache_dir="cache")
    said = refusal(os.path.dirname(loaded["test"].cache_files[0]["filename"]))
    assert "has the splits train, test" in said
    assert list(extract(said.split("'")[1])) == list(clips)[:3]


@pytest.mark.parametrize("form", [saved, as_parquet])
def test_a_missing_shard_is_named(clips, form):
    _, second = sorted(Path(folder := form(dataset_of(clips))).glob("*-of-*"))
    second.unlink()
    for audio in (folder, f"{folder}/*{second.suffix}"):
        assert f"the shard {second} is missing" in refusal(audio, skip_bad="all")


@pytest.mark.parametrize(
    "state", ['{"_data_files": [{"filen', "[]", '{"_data_files": [{"filename": "touch x |"}]}']
)
def test_a_damaged_state_is_refused(clips, state):
    write(f"{saved(dataset_of(clips))}/state.json", state)
    assert "saved/state.json: " in (message := refusal("saved")) and "damaged" in message


@pytest.mark.parametrize("form", [saved, as_parquet])
def test_parts_are_made_again_only_for_a_shard_that_has_changed(clips, form):
    audio = form(dataset_of(clips))

    def parts_made():
        summary = featkit.extract_fbank(audio, "p.JOB.ark", "p.scp", parts=2, jobs=1)
        assert_same(table_of("p.scp"), expected(clips))
        return summary.parts_made

    assert (parts_made(), parts_made()) == (2, 0)
    os.utime(max(Path(audio).glob("*-of-*")), (1, 1))
    assert parts_made() == 1


@EVERY_FORM
def test_segments_cut_the_rows_in_any_order(clips, form):
    keys = list(clips)
    write("segments", "".join(f"s{n} {keys[n % 4]} 0.1 0.{n + 2}\n" for n in (3, 0, 2, 4, 1, 7)))
    ours = extract(form(dataset_of(clips)), segments="segments")
    assert_same(ours, extract("wav.scp", segments="segments"))


CHANGES = {
    "select": lambda x: x.select([3, 1]),
    "slice": lambda x: x.select(range(1, 3)),
    "shuffle": lambda x: x.shuffle(1),
    "filter": lambda x: x.filter(lambda name: name == "spk2", input_columns="speaker_id"),
    "cast": lambda x: x.cast_column("audio", datasets.Audio(16000, decode=False)),
    "concatenate": lambda x: datasets.concatenate_datasets([x.select([2, 3]), x.select([1, 0])]),
    "add_column": lambda x: x.shuffle(1).remove_columns("text").add_column("text", list("abcd")),
    "with_format": lambda x: x.with_format("torch", columns=["text"]),
}


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_live_dataset_is_read_as_it_stands(clips, is_mapped):
    dataset = dataset_of(clips)
    dataset = datasets.load_from_disk(saved(dataset)) if is_mapped else dataset
    for change in CHANGES.values():
        changed = change(dataset)
        features, texts = as_its_owner_reads(changed.with_format(None))
        corpus = featkit.open_corpus(changed)
        assert {utterance.key: utterance.text for utterance in corpus} == texts
        assert len(corpus) == len(changed) and corpus[-1].key == list(features)[-1]
        assert_same(features_at_random(AudioDataset(changed, FRONT)), features)
    assert_same(looped(dataset.rename_column("audio", "speech")), expected(clips))


def test_what_a_live_dataset_cannot_do_has_a_remedy(clips):
    dataset = dataset_of(clips)
    changed = dataset.with_transform(lambda rows: rows)
    assert "with_format(None)" in refused(featkit.open_corpus, changed, error=UsageError)
    assert len(featkit.open_corpus(changed.with_format(None))) == 4
    assert "save_to_disk" in refusal(dataset, error=UsageError, parts=2)
    two = make_dataset({"source": cells_of(clips), "target": cells_of(clips)[::-1]}, "source")
    two = two.cast_column("target", datasets.Audio())
    assert "<Dataset>: it has audio in source and in target" in refusal(two)
    assert list(extract(two, audio_column="target")) == list(clips)[::-1]


def test_an_iterable_dataset_is_a_stream(clips):
    stream = dataset_of(clips).to_iterable_dataset(4).shuffle(1, buffer_size=2).with_format("torch")
    stream.set_epoch(3)
    undecoded = stream.cast_column("audio", datasets.Audio(decode=False))
    undecoded.set_epoch(3)
    order = [row["text"] for row in undecoded]
    corpus = featkit.open_corpus(stream)
    assert [x.text for x in corpus] == [x.text for x in corpus] == order
    with pytest.raises(TypeError, match="only be read from its start"):
        len(corpus)
    for arguments in ({"audio": stream}, {"audio": "clips", "noise": stream}):
        said = refused(AudioDataset, front=FRONT, error=UsageError, **arguments)
        assert "<IterableDataset> can only be read in order" in said


@pytest.mark.parametrize(
    "step",
    [
        lambda stream: stream.filter(lambda row: row["text"]),
        lambda stream: stream.map(lambda row: {"more": 1}),
    ],
)
def test_a_stream_that_would_need_torchcodec_gets_a_hint_that_works(clips, step, monkeypatch):
    stream = dataset_of(clips).to_iterable_dataset()
    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", False)
    assert ".decode(False)" in refusal(step(stream), UsageError)
    assert_same(extract(step(stream.decode(False))), expected(clips))
    assert "Drop any renaming" in refusal(stream.decode(False).remove_columns("text"), UsageError)


def test_a_bad_row_does_not_take_the_text_from_the_others(clips, caplog):
    first, second, *_ = cells_of(clips)
    columns = {"audio": [first, None, second], "text": list("abc"), "speaker": list("xyz")}
    item = AudioDataset(make_dataset(columns), FRONT, skip_bad=1)[0]
    assert (item["text"], item["label"]) == ("a", 0) and "no item gets" not in caplog.text

    dataset = make_dataset({"audio": [first, second], "text": ["a", None]})
    assert "text" not in AudioDataset(dataset, FRONT, skip_bad=1)[0]
    assert "text_column= and skip_bad=" in caplog.text
    assert AudioDataset(dataset, FRONT, text_column="text", skip_bad=1)[0]["text"] == "a"


def test_a_column_of_classes_can_keep_its_numbers(clips):
    dataset = dataset_of(clips).add_column("label", [10, 2, 0, 11])
    ids = {str(n): n for n in range(12)}
    items = AudioDataset(dataset, FRONT, speaker_column="label", label_ids=ids)
    assert [item["label"] for item in items] == [10, 2, 0, 11]


def test_an_endless_stream_of_samples_with_no_features(voice):
    def rows():
        while True:
            yield {"id": np.int64(7), "audio": {"array": voice / 32768, "sampling_rate": 16000}}

    utterances = iter(featkit.open_corpus(datasets.IterableDataset.from_generator(rows), jobs=1))
    first, second = next(utterances), next(utterances)
    assert (first.key, second.key) == ("7", "train-000001")
    assert np.array_equal(second.load()[0], voice / 32768)


# The columns of each corpus beside its audio, and those that give its keys, text and speakers.
SCHEMAS = {
    "LibriSpeech": (
        {
            "file": "/gone/{}.flac",
            "text": "A{}",
            "speaker_id": 19,
            "chapter_id": 198,
            "id": "19-{}",
        },
        ("19-{}", "A{}", "19"),
    ),
    "Common Voice": (
        {
            "client_id": "c{}",
            "path": "/gone/{}.mp3",
            "sentence": '"a{}',
            "up_votes": 2,
            "segment": "",
        },
        ("clip{}", '"a{}', "c{}"),
    ),
    "FLEURS": (
        {"id": 903, "num_samples": 16000, "path": "/gone/{}.wav", "transcription": "a{}"}
        | {"raw_transcription": "A{}.", "gender": 1, "lang_id": 19, "lang_group_id": 0},
        ("clip{}", "a{}", "clip{}"),
    ),
    "VoxPopuli": (
        {"audio_id": "clip{}", "language": 0, "raw_text": "A{}.", "normalized_text": "a{}"}
        | {"speaker_id": "96", "is_gold_transcript": True},
        ("clip{}", "a{}", "96"),
    ),
    "GigaSpeech": (
        {"segment_id": "clip{}", "speaker": "N/A", "text": "A{}", "begin_time": 2941.9}
        | {"end_time": 2945.1, "audio_id": "YOU0", "original_full_path": "audio/YOU0.opus"},
        ("clip{}", "A{}", "N/A"),
    ),
    "AMI": (
        {"meeting_id": "EN2001a", "audio_id": "AMI_{}", "text": "A{}", "begin_time": 0.5}
        | {"end_time": 0.9, "microphone_id": "H00", "speaker_id": "MEE068"},
        ("clip{}", "A{}", "MEE068"),
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_usual_schemas_need_no_flags(clips, name):
    example, wanted = SCHEMAS[name]
    columns = {
        column: [value.format(n) if isinstance(value, str) else value for n in range(4)]
        for column, value in example.items()
    }
    cells = [cell | {"path": f"clip{n}.wav"} for n, cell in enumerate(cells_of(clips))]
    embedded = make_dataset(columns | {"audio": cells}, sampling_rate=16000)
    # A loading script left the files where they were, and only their paths in the table.
    paths = [os.path.abspath(write(cell["path"], cell["bytes"])) for cell in cells]
    by_path = make_dataset(columns | {"audio": paths}, sampling_rate=16000)
    keys, texts, speakers = ([form.format(n) for n in range(4)] for form in wanted)
    for audio in (saved(embedded), as_parquet(embedded), embedded.to_iterable_dataset(), by_path):
        table, our_texts, our_speakers = with_lists(audio)
        assert_same(table, expected(dict(zip(keys, clips.values(), strict=True))))
        assert [*our_texts.values(), *our_speakers.values()] == texts + speakers


@pytest.mark.parametrize("form", [saved, as_parquet])
def test_an_id_that_repeats_only_across_shards_is_not_the_key(clips, form):
    audio = form(make_dataset({"id": [1, 2, 3, 1], "audio": cells_of(clips)}))
    assert list(extract(audio)) == list(clips)
    assert "the key 1 comes twice" in refusal(audio, key_column="id")


@pytest.mark.parametrize("path", [None, "audio.wav"])
def test_rows_that_nothing_tells_apart_have_their_numbers_saved_or_not(clips, path, caplog):
    dataset = make_dataset({"audio": [cell | {"path": path} for cell in cells_of(clips)]})
    features = expected({f"row-{n:06d}": samples for n, samples in enumerate(clips.values())})
    assert_same(extract(dataset), features)
    assert_same(extract(saved(dataset)), features)
    assert ("the keys are their numbers" in caplog.text) == bool(path)
    assert "comes twice" in refusal(write("list", "saved/data-00000-of-00002.arrow\n" * 2))


def stereo_file(voice, rate):
    both = soxr.resample(np.stack([voice, voice[::-1]], axis=1) / 32768, 16000, rate)
    soundfile.write(data := io.BytesIO(), both, rate, format="WAV")
    return data.getvalue(), soundfile.read(io.BytesIO(data.getvalue()), dtype="float32")[0]


@EVERY_FORM
@pytest.mark.parametrize("is_embedded", [True, False])
def test_a_columns_rate_and_channels_are_honoured(voice, form, is_embedded):
    data, both = stereo_file(voice, 44100)
    path = os.path.abspath(write("a.wav", data))
    cells = [{"bytes": data if is_embedded else None, "path": path}] * 2
    audio = form(make_dataset({"id": [1, 2], "audio": cells}, sampling_rate=8000, num_channels=1))
    wanted = soxr.resample(both.sum(axis=1) / np.float32(2**0.5), 44100, 8000)
    samples, rate = next(iter(featkit.open_corpus(audio))).load()
    assert rate == 8000 and len(samples) == -(-len(both) * 8000 // 44100)
    assert abs(samples[: len(wanted)] - wanted).max() < 1e-6
    features = featkit.fbank(samples, 8000)
    assert np.array_equal(extract(audio)["2"], features)
    if form is not FORMS["iterable"]:
        dataset = AudioDataset(audio, FRONT)
        assert np.array_equal(dataset[1]["feats"], features) and dataset.frames[1] == len(features)


def test_many_tiny_clips_and_segments_are_resampled_too(voice):
    data = io.BytesIO()
    soundfile.write(data, voice[:16000], 8000, format="WAV")
    wanted = soxr.resample(voice[:16000] / np.float32(32768), 8000, 16000)
    dataset = make_dataset({"audio": [data.getvalue()] * 40}, sampling_rate=16000)
    assert np.array_equal(extract(dataset)["row-000039"], featkit.fbank(wanted))
    write("segments", "".join(f"s{n} row-000000 {n / 50} {n / 50 + 0.1}\n" for n in range(40)))
    ours = extract(dataset, segments="segments")["s30"]
    assert np.array_equal(ours, featkit.fbank(wanted[9600:11200]))


@EVERY_FORM
def test_cells_of_samples(clips, form):
    cells = [
        {"path": f"{k}.mp3", "array": x / 32768, "sampling_rate": 16000} for k, x in clips.items()
    ]
    audio = form(make_dataset({"audio": cells}, None))
    wanted = expected({key: x / np.float32(32768) for key, x in clips.items()})
    assert_same(extract(audio), wanted)
    if form is not FORMS["iterable"]:
        assert_same(features_at_random(AudioDataset(audio, FRONT)), wanted)


@pytest.mark.parametrize("form", ["live", "saved", "parquet"])
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_read_rows_at_random_with_no_copy(clips, form, start, monkeypatch):
    from torch.utils.data import DataLoader

    dataset = AudioDataset(FORMS[form](dataset_of(clips)), FRONT)
    assert dataset._sources[0].index.copied_audio is None
    assert_same(features_at_random(pickle.loads(pickle.dumps(dataset))), expected(clips))
    workers = {"num_workers": 2, "multiprocessing_context": start}
    items = list(DataLoader(dataset, batch_size=None, sampler=[3, 0, 2, 1], **workers))
    features = {x["key"]: x["feats"].numpy() for x in sorted(items, key=lambda x: x["key"])}
    assert_same(features, expected(clips))


def test_live_datasets_mix_and_are_noise(clips):
    first, second = dataset_of(list(clips)[:2]), dataset_of(list(clips)[2:])
    assert_same(features_at_random(AudioDataset([first, second], FRONT)), expected(clips))
    ours, theirs = (AudioDataset("clips", FRONT, noise=x) for x in (dataset_of(clips), "wav.scp"))
    assert_same(features_at_random(ours), features_at_random(theirs))


@pytest.mark.slow
def test_reading_imports_neither_datasets_nor_pandas_nor_a_codec(clips):
    names = saved(dataset_of(clips)), as_parquet(dataset_of(clips))
    script = f"""import sys, featkit
for name in {names}:
    featkit.extract_fbank(name, "out.ark", write_text="text", device="cpu")
print(sorted(sys.modules.keys() & {{"datasets", "pandas", "torchcodec", "av", "soundfile"}}))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    assert "Hugging Face" in run("fbank", "saved", "out.ark").stderr


@pytest.mark.slow
def test_a_long_recording_that_is_resampled_outlives_its_batch():
    """Its file is small enough to be read with its batch, and its samples are read afterwards."""
    noises = np.random.default_rng(0).integers(-9999, 9999, (4, 1_100_000), np.int16)
    cells = [{"bytes": wav_bytes(noise, 4000), "path": None} for noise in noises]
    dataset = make_dataset({"id": list("abcd"), "audio": cells}, sampling_rate=16000)
    wanted = [featkit.load_audio(cell | {"sampling_rate": 16000})[0] for cell in cells]
    featkit.extract_fbank(dataset, "out.ark", jobs=2)
    for (_, feats), cell in zip(featkit.read("out.ark"), cells, strict=True):
        np.testing.assert_array_equal(feats, FrontEnd()(cell | {"sampling_rate": 16000}))
    for utterance, samples in zip(list(featkit.open_corpus(dataset)), wanted, strict=True):
        np.testing.assert_array_equal(utterance.load()[0], samples)
