"""x.parquet as an OUT and an IN. pyarrow is the judge of the bytes that featkit writes."""

import json
import os
import pickle
import re
import shutil
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featkit
from featkit._io.sealed import seal_json
from featkit._tables.parquet import trailer, writer
from featkit.training import FeatureDataset
from tests.support.corpora import json_lines, write_parquet
from tests.support.data_dirs import make_data_dir
from tests.support.files import (
    ROOT,
    assert_same,
    refused,
    run,
    snapshot,
    store,
    table_of,
    wav_bytes,
    write,
)
from tests.support.long import DENSE, long_matrix, speech_of

TYPES = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)] + ["f2", "f4", "f8"]
ONES = np.ones((2, 3), "f4")


def by_pyarrow(name="x.parquet"):
    return pyarrow.parquet.read_table(name, page_checksum_verification=True)


def arrays_by_pyarrow(name="x.parquet"):
    table, arrays = by_pyarrow(name), {}
    column = table["feats"].combine_chunks()
    column = getattr(column, "storage", column)  # if another test has imported datasets
    for key, cell in zip(table["key"].to_pylist(), column, strict=True):
        values = cell.values
        if pyarrow.types.is_list(values.type):
            (width,) = set(values.value_lengths().to_pylist()) or {0}
            arrays[key] = values.flatten().to_numpy().reshape(len(values), width)
        else:
            arrays[key] = values.to_numpy()
    return arrays


def notes_by_pyarrow(name="x.parquet"):
    return by_pyarrow(name).drop_columns("feats").to_pydict()


def write_foreign(name, columns, **options):
    pyarrow.parquet.write_table(pyarrow.table(columns), name, **options)
    return name


@pytest.fixture
def manifest(clips):
    """The last has no text and no speaker."""
    rows = [{"id": key, "audio_filepath": f"clips/{key}.wav"} for key in clips]
    for number, row in enumerate(rows[:-1]):
        row |= {"text": f"größer als {number}, 語", "speaker": row["id"][:4]}
    write("train.jsonl", json_lines(rows))
    return {
        column: [row.get(field) for row in rows]
        for column, field in [("key", "id"), ("text", "text"), ("speaker", "speaker")]
    }


# Writing


def test_features_go_with_their_text_and_speakers(feats, manifest):
    run("fbank", "train.jsonl", "x.parquet")
    assert by_pyarrow().column_names == ["key", "feats", "text", "speaker"]
    assert notes_by_pyarrow() == manifest
    assert_same(arrays_by_pyarrow(), feats)
    assert_same(table_of("x.parquet"), feats)
    assert not list(Path().glob(".x.parquet*"))


def test_a_wav_scp_has_only_the_columns_of_the_lists_that_are_given(feats):
    featkit.extract_fbank("wav.scp", "x.parquet")
    assert by_pyarrow().column_names == ["key", "feats"]
    text = write("text", "".join(f"{key} WORDS OF {key}\n" for key in feats))
    featkit.extract_fbank("wav.scp", "x.parquet", text=text)
    assert notes_by_pyarrow() == {"key": [*feats], "text": [f"WORDS OF {key}" for key in feats]}
    utt2spk = write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in feats))
    featkit.extract_fbank("wav.scp", "x.parquet", utt2spk=utt2spk)
    assert notes_by_pyarrow() == {"key": [*feats], "speaker": [key[:4] for key in feats]}


def test_a_faster_copy_has_its_own_speaker_and_a_piece_has_no_text(clips, manifest):
    featkit.extract_fbank("train.jsonl", "x.parquet", speed=[1.1], chunk=1.6)
    rows = {row["key"]: row for row in by_pyarrow().drop_columns("feats").to_pylist()}
    assert len(clips["spk1-utt1"]) < 1.1 * 1.6 * 16000 < len(clips["spk1-utt2"])
    assert rows["sp1.1-spk1-utt1-0000"]["text"] == manifest["text"][0]
    for key in ("sp1.1-spk1-utt2-0000", "sp1.1-spk1-utt2-0001"):
        assert (rows[key]["text"], rows[key]["speaker"]) == (None, "sp1.1-spk1")


def test_a_clip_of_exactly_one_chunk_keeps_its_text(voice, caplog):
    def texts_of(samples):
        write("a.wav", wav_bytes(voice[:samples]))
        featkit.extract_fbank("a.wav", "x.parquet", text=write("text", "a word\n"), chunk=1)
        return notes_by_pyarrow().get("text")

    assert texts_of(16_000) == ["word"] and not caplog.text
    assert texts_of(16_001) is None and "cuts a in pieces" in caplog.text


def test_tiny_clips_keep_their_text_and_any_jobs_give_the_same_bytes(voice, monkeypatch):
    monkeypatch.setattr(writer, "_GROUP_BYTES", 50_000)
    rows = [
        {"audio_filepath": f"{n}.wav"} | ({"text": f"{n}"} if n > 90 else {}) for n in range(99)
    ]
    for number in range(len(rows)):
        write(f"{number}.wav", wav_bytes(voice[100 * number :][: 800 + 9 * number]))
    write("tiny.jsonl", json_lines(rows))
    for jobs in (1, 3):
        featkit.extract_fbank("tiny.jsonl", f"{jobs}.parquet", jobs=jobs)
    assert Path("1.parquet").read_bytes() == Path("3.parquet").read_bytes()
    assert pyarrow.parquet.read_metadata("1.parquet").num_row_groups > 2
    assert notes_by_pyarrow("1.parquet")["text"] == [row.get("text") for row in rows]
    featkit.extract_fbank("tiny.jsonl", "x.ark")
    assert_same(arrays_by_pyarrow("1.parquet"), table_of("x.ark"))


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(TYPES),
    frame_shape=st.sampled_from([(), (1,), (2,), (65,), (129,), (9000,)]),
    sizes=st.lists(st.tuples(st.integers(1, 600), st.integers(0, 600)), min_size=1, max_size=3),
    data=st.data(),
)
def test_any_type_and_padding_is_read_back_by_both_readers(dtype, frame_shape, sizes, data):
    rng, table = np.random.default_rng(0), {}
    for number, (frames, padding) in enumerate(sizes):
        if frame_shape == (9000,):
            frames, padding = 1 + frames // 40, padding // 40
        noise = rng.bytes(frames * int(np.prod(frame_shape)) * np.dtype(dtype).itemsize)
        array = np.frombuffer(noise, dtype).reshape(frames, *frame_shape)
        table[f"k{number}"] = np.concatenate([array, np.repeat(array[-1:], padding, axis=0)])
    store("x.parquet", table)
    for arrays in (arrays_by_pyarrow(), table_of("x.parquet")):
        facts = [(key, x.dtype, x.shape, x.tobytes()) for key, x in arrays.items()]
        assert facts == [(key, x.dtype, x.shape, x.tobytes()) for key, x in table.items()]
    first, stop = (data.draw(st.integers(0, len(table["k0"]))) for _ in range(2))
    rows = featkit.open_table("x.parquet").rows("k0", first, stop)
    assert rows.tobytes() == table["k0"][first:stop].tobytes()


def test_values_of_any_layout_in_memory_and_empty_ones():
    matrix = np.arange(12, dtype="f4").reshape(3, 4)
    table = {"none": np.zeros((0, 0)), "a b": matrix.T.copy().T, "é": matrix.astype(">f4")[::-1]}
    store("x.parquet", table)
    assert [x.tolist() for x in arrays_by_pyarrow().values()] == [
        x.tolist() for x in table.values()
    ]
    assert_same(table_of("x.parquet"), table | {"none": np.zeros((0, 4))})
    store("x.parquet", {})
    assert by_pyarrow().num_rows == 0 and table_of("x.parquet") == {}


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"then": "add-deltas"}, {"pad_with": "zeros"}]
)
def test_padding_takes_almost_no_room(clips, options):
    for name in ("x.parquet", "x.npz"):
        featkit.extract_fbank("wav.scp", name, preset="whisper", **options)
    assert_same(arrays_by_pyarrow(), table_of("x.npz"))
    assert os.path.getsize("x.parquet") < os.path.getsize("x.npz") / 6  # 7 s of speech in 120
    featkit.convert("x.npz", "y.parquet")  # Padding that was written out gives the same pages.
    pages = [
        Path(x).read_bytes().partition(b"featkit-table")[0] for x in ("x.parquet", "y.parquet")
    ]
    assert pages[0] == pages[1]


def test_a_clip_that_fills_its_window(voice):
    for count in (15_000, 15_999, 16_000):
        write("a.wav", wav_bytes(voice[:count]))
        for name in ("x.parquet", "x.ark"):
            featkit.extract_fbank("a.wav", name, preset="whisper", pad_to=1)
        assert_same(arrays_by_pyarrow(), table_of("x.ark"))


def test_a_long_utterance_is_never_held_whole(voice):
    write("long.wav", wav_bytes(speech_of(voice, 80_000)))
    featkit.extract_fbank("long.wav", "x.ark", **DENSE)
    for jobs in (1, 2):
        featkit.extract_fbank("long.wav", f"{jobs}.parquet", jobs=jobs, **DENSE)
    assert Path("1.parquet").read_bytes() == Path("2.parquet").read_bytes()
    assert_same(arrays_by_pyarrow("1.parquet"), table_of("x.ark"))

    matrix = long_matrix()
    table = featkit.open_table(store("x.parquet", {"a": matrix}))
    tracemalloc.start()
    rows = table.rows("a", 20_000, 21_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(rows, matrix[20_000:21_000]) and peak < matrix.nbytes / 4


def test_featkit_write_takes_text_and_speakers():
    with featkit.write("x.parquet", frame_rate=50) as out:
        out.add("a", ONES, text="two\nlines", speaker="s")
        out["b"] = ONES
        out.add("c", ONES, text="")
    expected = {"key": ["a", "b", "c"], "text": ["two\nlines", None, ""]}
    assert notes_by_pyarrow() == expected | {"speaker": ["s", None, None]}
    assert featkit.inspect("x.parquet")["seconds"]["max"] == 2 / 50

    def add(name, **notes):
        with featkit.write(name) as out:
            out.add("a", ONES, **notes)

    assert "x.parquet" in refused(add, "x.ark", text="words", error=featkit.UsageError)
    with pytest.raises(TypeError, match="speaker must be a str"):
        add("y.parquet", speaker=7)


def test_convert_carries_the_notes_of_a_data_directory_a_pack_and_a_table():
    make_data_dir(recordings=3)
    featkit.extract_data_dir("data/train")
    featkit.pack("data/train", "pack")
    keys = ["a-000", "b-001", "c-002"]
    expected = {"key": keys, "text": ["SOME WORDS"] * 3, "speaker": ["a", "b", "c"]}
    for number, source in enumerate(["data/train", "pack", "0.parquet"]):
        featkit.convert(source, f"{number}.parquet", dtype="float16")
        assert notes_by_pyarrow(f"{number}.parquet") == expected
    halves = {key: x.astype("f2") for key, x in table_of("data/train").items()}
    assert_same(arrays_by_pyarrow("2.parquet"), halves)


def test_a_slice_has_its_recordings_speaker_and_its_own_caption(manifest):
    featkit.extract_fbank("train.jsonl", "all.parquet")
    featkit.slice_features("all.parquet", write("segments", "w spk1-utt1 0.5 1\n"), "x.parquet")
    assert notes_by_pyarrow() == {"key": ["w"], "speaker": ["spk1"]}
    assert_same(arrays_by_pyarrow(), {"w": featkit.load("all.parquet", "spk1-utt1")[50:98]})
    captions = write("captions", "spk1-utt1\t0.5\t1\ta word\n")
    featkit.slice_features("all.parquet", captions, "x.parquet", rule="captions")
    assert notes_by_pyarrow() == {
        "key": ["spk1-utt1-0000"],
        "text": ["a word"],
        "speaker": ["spk1"],
    }


def test_a_named_pipe_gets_the_same_bytes(clips):
    featkit.extract_fbank("wav.scp", "x.parquet")
    os.mkfifo("pipe.parquet")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe.parquet").read_bytes()))
    reader.start()
    featkit.extract_fbank("wav.scp", "pipe.parquet")
    reader.join()
    assert received == [Path("x.parquet").read_bytes()]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"index": "x.scp"}, "an index cannot point into x.parquet"),
        ({"compress": True}, "only an archive holds compressed"),
        ({"write_cuts": "cuts.jsonl.gz"}, "point into an archive"),
        ({"parts": 2}, "parts are archives"),
    ],
)
def test_flags_for_archives_are_refused_before_the_input_is_read(flags, words):
    arguments = featkit.extract_fbank, "missing.scp", "x.parquet"
    assert words in refused(*arguments, error=featkit.UsageError, **flags)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("b", np.ones((2, 4), "f4"), "float32 with 4 columns, and each value before it"),
        ("b", np.ones(3, "f4"), "a vector of float32"),
        ("b", np.ones((2, 3)), "Give all one type"),
        ("b", np.ones((2, 3, 1), "f4"), "only vectors or matrices"),
        ("b", np.ones((2, 0), "f4"), "only vectors or matrices"),
        ("b", np.ones((2, 3), "c8"), "only vectors or matrices"),
        ("b", np.broadcast_to(ONES[0], (2**30, 3)), "too large for a cell"),
        ("\udcff", ONES, "its key is not UTF-8"),
    ],
)
def test_a_value_that_does_not_fit_leaves_the_old_file(key, value, words):
    store("x.parquet", {"old": ONES})
    assert words in refused(store, "x.parquet", {"a": ONES, key: value})


def test_mixed_types_go_in_with_dtype():
    store("x.ark", {"a": ONES, "b": ONES.astype("f8")})
    assert "--dtype" in refused(featkit.convert, "x.ark", "x.parquet")
    featkit.convert("x.ark", "x.parquet", dtype="float32")
    assert_same(arrays_by_pyarrow(), {"a": ONES, "b": ONES})


def test_only_featkits_own_table_is_replaced(clips):
    write_parquet("audio.parquet", clips)
    featkit.extract_fbank("wav.scp", "x.parquet")
    pyarrow.parquet.write_table(by_pyarrow(), "again.parquet")
    for name in ("audio.parquet", "again.parquet", write("notes.parquet", "mine")):
        assert "is not a Parquet table that featkit wrote" in refused(
            featkit.extract_fbank, "wav.scp", name
        )
    assert "is also an input" in refused(featkit.convert, "x.parquet", "x.parquet")
    featkit.extract_mfcc("wav.scp", "x.parquet")
    assert featkit.load("x.parquet", "spk1-utt1").shape[1] == 13


# The record of the front end


@pytest.mark.parametrize("preset", ["whisper", "hifigan"])
def test_every_command_goes_by_the_record_as_for_an_archive(clips, preset):
    write("segments", "word spk1-utt1 0.5 -1\n")
    results = []
    for name in ("x.ark", "x.parquet"):
        featkit.extract_fbank("wav.scp", name, preset=preset)
        if name == "x.parquet":  # It needs no file beside it, and not even its extension.
            featkit.convert(name, "y.parquet")
            name = shutil.move("y.parquet", "moved")
        featkit.slice_features(name, "segments", "word.npy")
        featkit.compute_cmvn(name, "cmvn.npy")
        featkit.pack(name, f"{name}.pack")
        report = featkit.inspect(name)
        shorter = [len(FeatureDataset(x, max_duration=1.7)) for x in (name, f"{name}.pack")]
        assert shorter == [sum(len(x) < 1.7 * 16000 for x in clips.values())] * 2
        arrays = [np.load(x).tolist() for x in ("word.npy", "cmvn.npy")]
        results.append((report["seconds"], report["front_end"], arrays))
    assert results[0] == results[1]
    assert report["seconds"]["max"] == pytest.approx(max(map(len, clips.values())) / 16000, 0.01)
    about = json.loads(pyarrow.parquet.read_schema("x.parquet").metadata[b"featkit"])
    assert (about["version"], about["preset"]) == (1, preset)


def test_version_1_still_opens():
    """Made of 0.1 s and 0.2 s of a clip, with `--preset whisper --pad-to 0.2 --num-mel-bins 8`."""
    name = ROOT / "tests/data/parquet-v1/feats.parquet"
    assert_same(table_of(name), arrays_by_pyarrow(name))
    dataset = FeatureDataset(name)
    assert list(dataset.frames) == [20, 20] and featkit.inspect(name)["padding_frames"] == 10
    assert [(x["key"], x["text"]) for x in dataset] == [("short", "één"), ("full", "two words")]
    assert "--num-mel-bins=8" in featkit.inspect(name)["front_end"]["config"]


def test_a_later_version_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trailer, "seal_json", lambda _, x: seal_json(b"featkit-parquet 2", x))
        store("x.parquet", {"a": ONES})
    assert "x.parquet: it has the format featkit-parquet 2" in refused(table_of, "x.parquet")


# Reading


def test_a_dataset_has_text_and_speakers_in_any_order_and_after_pickling(feats, manifest):
    write("train.jsonl", "".join(Path("train.jsonl").read_text().splitlines(True)[:3]))
    featkit.extract_fbank("train.jsonl", "x.parquet")
    pyarrow.parquet.write_table(by_pyarrow(), "again.parquet", row_group_size=2)
    for name in ("x.parquet", "again.parquet"):
        dataset = pickle.loads(pickle.dumps(FeatureDataset(name, mode="valid")))
        for row in (2, 0, 1):
            item = dataset[row]
            expected = [manifest[column][row] for column in ("key", "text", "speaker")]
            assert [item["key"], item["text"], item["label"]] == expected
            assert np.array_equal(item["feats"], feats[item["key"]])


def test_a_pattern_is_one_table_whose_files_keep_their_own_records(clips):
    lines = Path("wav.scp").read_text().splitlines(True)
    for number in (1, 0):
        write("half.scp", "".join(lines[2 * number :][:2]))
        featkit.extract_fbank("half.scp", f"part-{number}.parquet", preset="whisper")
    featkit.extract_fbank("wav.scp", "x.ark", preset="whisper")
    assert_same(table_of("part-*.parquet"), table_of("x.ark"))
    assert featkit.inspect("part-*.parquet")["seconds"] == featkit.inspect("x.ark")["seconds"]

    shutil.copy("part-0.parquet", "part-2.parquet")
    message = refused(featkit.convert, "part-*.parquet", "y.ark")
    assert "part-2.parquet:2: spk1-utt2 is the key of part-0.parquet:2 too" in message
    featkit.extract_fbank("clips/spk1-utt1.wav", "other-0.parquet", preset="whisper")
    featkit.extract_fbank("clips/spk1-utt2.wav", "other-1.parquet")
    assert "different front ends" in refused(featkit.compute_cmvn, "other-*.parquet", "cmvn")


def test_a_range_is_one_table_and_may_lack_no_file():
    for number in (0, 1, 3):
        store(f"x-0000{number}-of-00004.parquet", {f"{number}": ONES})
    assert list(table_of("x-{00000..00001}-of-00004.parquet")) == ["0", "1"]
    for name in ("x-{00000..00003}-of-00004.parquet", "x-*.parquet"):
        assert "x-00002-of-00004.parquet" in refused(featkit.compute_cmvn, name, "stats")


def test_a_table_that_is_replaced_while_it_is_open_is_refused():
    pickled = pickle.dumps(featkit.open_table(store("x.parquet", {"a": ONES})))
    store("x.parquet", {"a": 2 * ONES})
    assert "changed" in refused(lambda: pickle.loads(pickled)["a"])


@pytest.mark.parametrize(
    "list_type",
    [
        pyarrow.list_(pyarrow.list_(pyarrow.float32())),
        pyarrow.large_list(pyarrow.large_list(pyarrow.float64())),
        pyarrow.list_(pyarrow.list_(pyarrow.int16(), 3)),
    ],
)
def test_lists_of_any_kind_from_another_program(list_type):
    arrays = {f"{n}": np.arange(3 * n).reshape(n, 3) + n for n in range(1, 8)}
    feats = pyarrow.array([x.tolist() for x in arrays.values()], list_type)
    columns = {"extra": [0.5] * 7, "feats": feats, "key": range(1, 8)}
    write_foreign("x.parquet", columns, row_group_size=3, compression="zstd")
    for name, compression in (("x.arrow", None), ("lz4.arrow", "lz4")):
        table, options = by_pyarrow(), pyarrow.ipc.IpcWriteOptions(compression=compression)
        with pyarrow.ipc.new_file(name, table.schema, options=options) as file:
            file.write_table(table, max_chunksize=2)
    for name in ("x.parquet", "x.arrow", "lz4.arrow"):
        assert_same(table_of(name), arrays)
        table = featkit.open_table(name)
        assert_same({key: table[key] for key in reversed(arrays)}, dict(reversed(arrays.items())))


def test_bad_rows_of_another_program_are_bad_utterances():
    cells = {"good": [[1.0, 2]], "null": None, "hole": [[1.0, None]], "ragged": [[1.0], [2.0, 3]]}
    write_foreign("x.parquet", {"key": [*cells], "feats": [*cells.values()]})
    assert "x.parquet: null: its features are null" in refused(
        featkit.convert, "x.parquet", "x.ark"
    )
    featkit.convert("x.parquet", "x.ark", skip_bad="all", rejects="rejects.tsv")
    assert_same(table_of("x.ark"), {"good": [[1, 2]]})
    assert "ragged: its frames have from 1 to 2 values" in Path("rejects.tsv").read_text()


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"id": ["a"], "feats": [[1.0]]}, "no columns named key"),
        ({"key": ["a", None], "feats": [[1.0], [1.0]]}, "row 2 has no key"),
        ({"key": [0.5], "feats": [[1.0]]}, "neither text nor integers"),
        ({"key": ["a"], "feats": ["words"]}, "no lists of numbers"),
        ({"key": ["a"], "input_features": [[1.0]]}, "columns key and feats"),
    ],
)
def test_a_table_that_is_not_of_features_is_refused(columns, words):
    message = refused(featkit.convert, write_foreign("x.parquet", columns), "x.ark")
    assert message.startswith("x.parquet") and words in message


def test_a_table_with_audio_too_gives_that_to_a_front_end(voice):
    columns = {"audio": [{"bytes": wav_bytes(voice), "path": "a.wav"}], "feats": [ONES.tolist()]}
    write_foreign("both.parquet", columns | {"key": ["a"]})
    assert featkit.pack("both.parquet", "stored").frames == len(ONES)
    featkit.pack("both.parquet", "computed", preset="lhotse")
    assert_same(table_of("computed"), {"a": featkit.FrontEnd(preset="lhotse")(voice, 16000)})
    featkit.compute_cmvn("both.parquet", "stats", num_mel_bins=40)
    assert featkit.load("stats").shape == (2, 41)
    assert featkit.inspect(write_foreign("no_keys.parquet", columns))["kind"] == "audio"


def test_features_are_not_taken_for_audio():
    store("x.parquet", {"a": ONES})
    assert "features" in refused(featkit.extract_fbank, "x.parquet", "x.ark")


@pytest.mark.slow
def test_a_small_file_that_unpacks_to_gigabytes_is_refused():
    indices = pyarrow.array(np.zeros(2**12, "i4"))
    text = pyarrow.DictionaryArray.from_arrays(indices, ["x" * 2**20])
    write_foreign("x.parquet", {"key": range(2**12), "feats": [[1.0]] * 2**12, "text": text})
    assert "unpacks to far more" in refused(featkit.convert, "x.parquet", "y.parquet")


def test_no_damaged_byte_changes_what_is_read():
    with featkit.write("good.parquet", frame_rate=50) as out:
        out.add("a", np.float32([[1, 2], [3, 4], [3, 4]]), text="words", speaker="s")
        out.add("b", ONES[:, :2], text="more", speaker="t")
    good = Path("good.parquet").read_bytes()
    footer_start = len(good) - 8 - int.from_bytes(good[-8:-4], "little")
    places = [*range(200), *range(200, footer_start, 23), *range(footer_start, len(good), 97)]
    damaged = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in places]
    refusals = 0
    for data in [*damaged, good[:3], good[:30], good[:-1], good + b"\n", good + good]:
        write("x.parquet", data)
        try:
            featkit.convert("x.parquet", "y.parquet", jobs=1, no_sync=True)
        except featkit.DataError as error:
            assert re.match(r"x\.parquet\b", str(error)) and "y.parquet" not in snapshot()
            refusals += 1
        else:
            assert by_pyarrow("y.parquet").equals(by_pyarrow("good.parquet"))
            os.remove("y.parquet")
    assert refusals > 0.9 * len(damaged)


def test_a_damaged_page_loses_only_its_utterance(feats):
    featkit.convert("feats.ark", "x.parquet")
    data = bytearray(Path("x.parquet").read_bytes())
    data[1000] ^= 1
    write("x.parquet", data)
    with pytest.raises(OSError, match="CRC"):
        by_pyarrow()
    message = refused(featkit.convert, "x.parquet", "x.ark")
    assert message.startswith("x.parquet: spk1-utt1: truncated or damaged: the checksum")
    featkit.convert("x.parquet", "x.ark", skip_bad="1")
    assert list(table_of("x.ark")) == list(feats)[1:]
