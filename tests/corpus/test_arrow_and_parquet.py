"""Arrow and Parquet files of audio in all their layouts, whole and damaged."""

import gzip
import io
import os
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit import _limits as limits
from featkit._corpus import index
from featkit._io.snappy import SnappyReader
from featkit._io.stores import MemoryStore
from featkit.training import AudioDataset
from tests.support.corpora import expected, with_lists
from tests.support.files import assert_same, extract, refusal, run, wav_bytes, write
from tests.support.hugging_face import cells_of, features_at_random, write_table
from tests.support.oracles import need

NAMES = pytest.mark.parametrize("name", ["x.arrow", "x.parquet"])
PLAIN = {"use_dictionary": False}
SMALL_PAGES = {"write_batch_size": 1, "data_page_size": 1}
# How each is written, and whether a dataset reads it where it is.
LAYOUTS = {
    "stream": ("x.arrow", {"rows": 3}, True),
    "file": ("x.arrow", {"is_file": True, "rows": 2}, True),
    "lz4": ("x.arrow", {"is_file": True, "compression": "lz4", "rows": 4}, False),
    "snappy dictionary": ("x.parquet", {}, True),
    "full dictionary": ("x.parquet", SMALL_PAGES | {"dictionary_pagesize_limit": 100_000}, True),
    "snappy": ("x.parquet", PLAIN | {"row_group_size": 4}, True),
    "plain": ("x.parquet", PLAIN | SMALL_PAGES | {"compression": "none"}, True),
    "plain dictionary": ("x.parquet", {"compression": "none", "write_statistics": False}, True),
    "version 2": ("x.parquet", PLAIN | {"data_page_version": "2.0"}, True),
    "version 2 dictionary": ("x.parquet", {"data_page_version": "2.0"}, True),
    "zstd": ("x.parquet", {"compression": "zstd"}, False),
    "checksums": ("x.parquet", {"write_page_checksum": True}, False),
    "delta": ("x.parquet", PLAIN | {"column_encoding": {"audio.bytes": "DELTA_BYTE_ARRAY"}}, False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_order_and_at_random(clips, layout):
    """One row has only a path, one has nothing, and two repeat the audio of others."""
    name, settings, is_in_place = LAYOUTS[layout]
    keys = [list(clips)[n] for n in (0, 1, 0, 2, 3, 1)]
    cells = cells_of(keys)
    cells[3] = {"bytes": None, "path": f"clips/{keys[3]}.wav"}
    write_table(name, {"id": list("abcdefg"), "audio": [*cells, None]}, **settings)
    wanted = expected({key: clips[clip] for key, clip in zip("abcdef", keys, strict=True)})
    assert f"{name}:7: g has no audio" in refusal(name)
    assert_same(extract(name, skip_bad=1), wanted)
    dataset = AudioDataset(name, featkit.FrontEnd(), skip_bad=1, limit=6)
    assert (dataset._sources[0].index.copied_audio is None) == is_in_place
    assert_same(features_at_random(dataset), wanted)


@NAMES
@pytest.mark.parametrize("kind", ["binary", "large_binary", "binary_view"])
def test_a_column_of_bytes_under_any_name(clips, name, kind):
    need("pyarrow")
    import pyarrow

    write_table(name, {"sound": pyarrow.array([x["bytes"] for x in cells_of(clips)], kind)})
    wanted = expected({f"x-{n:06d}": samples for n, samples in enumerate(clips.values())})
    assert "--audio-column" in refusal(name)
    assert_same(extract(name, audio_column="sound"), wanted)


@NAMES
def test_the_keys_are_the_id_or_the_stem_or_the_row(clips, name):
    first, second, *_ = cells_of(clips)
    audio = [first | {"path": "x/first one.flac"}, second | {"path": None}]
    assert list(extract(write_table(name, {"audio": audio}))) == ["first_one", "x-000001"]
    assert list(extract(write_table(name, {"id": [5, 6], "audio": audio}))) == ["5", "6"]
    assert list(extract(name, key_column="none")) == ["first_one", "x-000001"]
    for folder in ("all/de", "all/en"):
        os.makedirs(folder)
        write_table(f"{folder}/{name}", {"audio": [first | {"path": None}]})
    assert list(extract("all")) == ["de/x-000000", "en/x-000000"]


@NAMES
@pytest.mark.parametrize(
    "others",
    [
        {"start_ts": [90.0] * 4, "end_ts": [95.0] * 4},
        {"start": [0.5] * 4, "end": [0.9] * 4},
        {"audio_filepath": ["/gone/a.wav"] * 4, "offset": [0.5] * 4, "duration": [0.2] * 4},
    ],
)
def test_embedded_audio_beats_times_and_stale_paths(clips, name, others):
    assert_same(extract(write_table(name, others | {"audio": cells_of(clips)})), expected(clips))


@NAMES
@pytest.mark.parametrize("is_cell", [False, True])
def test_rows_of_paths_are_a_manifest(clips, name, is_cell):
    need("pyarrow")
    import pyarrow

    audio = ["clips/spk1-utt1.wav"] * 2
    if is_cell:
        struct = pyarrow.struct({"bytes": "binary", "path": "string"})
        audio = pyarrow.array([{"path": path} for path in audio], struct)
    write_table(name, {"audio": audio, "start": [0, 0.5], "end": [0.5, 1]})
    voice = clips["spk1-utt1"]
    wanted = {"spk1-utt1": voice[:8000], "spk1-utt1-000000500": voice[8000:16000]}
    assert_same(extract(name), expected(wanted))
    write_table(name, {"audio": audio, "start_ts": [0, 0.5], "end_ts": [0.5, 1]})
    assert "start_ts" in refusal(name)


@NAMES
def test_a_bad_cell_is_one_bad_utterance(voice, name):
    good = {"array": voice / 32768, "sampling_rate": 16000}
    cells = [good | {"sampling_rate": 0}, good | {"array": voice * 1.0}, None, good]
    said = refusal(write_table(name, {"audio": cells[:1]}))
    assert f"x-000000: {name}:1: its sampling_rate is 0" in said
    assert list(extract(write_table(name, {"audio": cells}), skip_bad=3)) == ["x-000003"]
    files = [b"", b"no audio", wav_bytes(voice)]
    assert list(extract(write_table(name, {"audio": files}), skip_bad=2)) == ["x-000002"]


@pytest.mark.parametrize("parts", [{}, {"parts": 2}])
def test_arrow_may_be_gzipped_or_come_from_a_command(clips, parts):
    write_table("x.arrow", {"audio": cells_of(clips), "text": list("abcd")}, rows=3)
    write("x.arrow.gz", gzip.compress(Path("x.arrow").read_bytes(), 1))
    for audio in ("x.arrow.gz", "cat x.arrow |", write("list", "pipe:cat x.arrow")):
        options = {"allow_commands": True, "write_text": "text", "jobs": 1}
        featkit.extract_fbank(audio, "p.JOB.ark", "p.scp", **options, **parts)
        assert_same(dict(featkit.read("p.scp")), expected(clips))
        assert Path("text").read_text().split()[1::2] == list("abcd")


@NAMES
def test_a_table_that_is_no_audio_says_what_it_is(clips, name):
    said = refusal(write_table(name, {"text": ["a"]}))
    assert f"{name}: it has no column of audio, but only text" in said
    said = refusal(write_table(name, {"key": ["a"], "feats": [[[1.0]]]}))
    assert "features, not audio" in said
    assert "table, not a list" in refusal(f"scp:{name}")


def test_parquet_is_no_stream(clips):
    write_table("x.parquet", {"audio": cells_of(clips)})
    assert "cannot be read as a stream" in refusal("cat x.parquet |")


@pytest.mark.slow
@pytest.mark.parametrize("head", [b"PAR1\x15\0", b"ARROW1\0\0"])
def test_without_pyarrow_the_extra_is_named(head):
    assert "needs the extra `parquet`" in run("fbank", write("x", head), "x.ark", status=2).stderr


@pytest.mark.parametrize("layout", ["stream", "file", "lz4", "plain", "snappy"])
def test_a_file_that_is_cut_anywhere_is_refused(clips, layout):
    name, settings, _ = LAYOUTS[layout]
    data = Path(write_table(name, {"audio": cells_of(clips)}, **settings)).read_bytes()
    # Each message of Arrow starts with this mark, so these include the end of each batch.
    marks = [
        n for n in range(8, len(data), 8) if data[n : n + 4] == b"\xff" * 4 and not data[n + 7]
    ]
    sizes = {*marks[:3], *marks[-3:], 9, 200, len(data) // 2, len(data) - 9, len(data) - 1}
    for size in sizes:
        said = refusal(write(name, data[:size]), skip_bad="all")
        assert said.startswith(f"{name}: truncated or damaged: "), size


def test_arrow_with_a_hole_or_a_second_table_is_refused(clips):
    data = Path(write_table("x.arrow", {"audio": cells_of(clips)}, rows=1)).read_bytes()
    half = len(data) // 2
    assert "does not start as Arrow's do" in refusal(
        write("x.arrow", data[:half].ljust(len(data), b"\0"))
    )
    assert "goes on after the mark of its end" in refusal(write("x.arrow", data * 2))


@pytest.mark.parametrize("layout", ["plain", "snappy", "checksums"])
def test_a_wrong_length_in_a_page_is_damage_of_the_table(layout):
    noise = np.random.default_rng(0).integers(-9999, 9999, (4, 4000), np.int16)
    name, settings, _ = LAYOUTS[layout]
    files = list(map(wav_bytes, noise))
    data = Path(
        write_table(name, {"audio": files}, write_statistics=False, **settings)
    ).read_bytes()
    length = len(files[0]).to_bytes(4, "little")
    damaged = data.replace(length + b"RIFF", b"\0\0\0\x70RIFF", 1)
    assert damaged != data
    assert "x.parquet: truncated or damaged" in refusal(write(name, damaged), skip_bad="all")


@pytest.mark.slow
def test_no_byte_of_a_footer_gives_more_than_an_error(voice):
    """pyarrow aborts the process if it is asked about some of these."""
    cells = [{"bytes": wav_bytes(voice[:500]), "path": "a.wav"}]
    name = write_table("x.parquet", {"audio": cells}, store_schema=False, write_statistics=False)
    data, messages = Path(name).read_bytes(), []
    for n in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data)):
        for change in (1, 2, 16):
            try:
                featkit.open_corpus(
                    write(name, data[:n] + bytes([data[n] ^ change]) + data[n + 1 :])
                )
            except featkit.DataError as error:
                messages.append(error.message)
    assert len(messages) > 100 and {x for x in messages if "x.parquet" not in x} == set()


def test_a_batch_that_unpacks_hugely_is_refused(voice, monkeypatch):
    monkeypatch.setattr(limits, "PARQUET_PAGE_BYTES", 10_000)
    columns = {"audio": [wav_bytes(voice)], "text": ["a"]}
    assert len(extract(write_table("x.arrow", columns, compression="zstd"))) == 1
    write_table("x.arrow", columns | {"text": ["a" * 10**7]}, compression="zstd")
    assert "x.arrow: a batch unpacks to" in refusal("x.arrow")


@pytest.mark.parametrize("layout", ["stream", "snappy"])
def test_a_cached_index_serves_until_the_table_changes(clips, layout, monkeypatch):
    monkeypatch.setattr(index, "_MIN_CACHED_ROWS", 1)
    name, settings, _ = LAYOUTS[layout]
    for keys in (list(clips), list(clips)[::-1]):
        write_table(name, {"audio": cells_of(keys)}, **settings)
        first = AudioDataset(name, featkit.FrontEnd())
        with monkeypatch.context() as patch:
            patch.setattr(index, "_IndexBuilder", None)
            again = AudioDataset(name, featkit.FrontEnd())
        assert_same(features_at_random(again), expected({key: clips[key] for key in keys}))
    write_table(name, {"audio": cells_of(clips)}, **settings)
    with pytest.raises(featkit.DataError, match="changed while it was being read"):
        first[0]


@pytest.mark.slow
@NAMES
def test_a_recording_too_long_for_a_batch(voice, name):
    samples = np.resize(voice, 4_300_000)
    table, _, _ = with_lists(write_table(name, {"audio": [wav_bytes(samples)], "text": ["a"]}))
    assert_same(table, expected({"x-000000": samples}))


def test_snappy_gives_pyarrows_bytes_from_any_place(voice):
    need("pyarrow")
    import pyarrow

    random = np.random.default_rng(0)
    patterns = [random.bytes(period) * (3000 // period) for period in range(1, 70)]
    data = b"".join([voice.tobytes(), bytes(200_000), random.bytes(1_300_000), *patterns])
    packed = MemoryStore(pyarrow.compress(data, "snappy", asbytes=True))
    reader, original = SnappyReader.at_start(packed, 0, len(data)), io.BytesIO(data)
    for count in [4, 65_532, 65_536, 0, 1_200_000, *random.integers(1, 30_000, 100).tolist()]:
        count, place = min(count, reader.remaining), reader.place()
        assert reader.read(count) == original.read(count) == SnappyReader(packed, place).read(count)
    assert not reader.remaining


def test_snappy_whose_blocks_refer_to_each_other_is_not_taken():
    block = np.random.default_rng(0).bytes(2**16)
    literal, copy = b"\xf4\xff\xff" + block, b"\x0e\x04\x00"  # of the last four bytes
    reader = SnappyReader.at_start(MemoryStore(b"\x84\x80\x04" + literal + copy), 0, 2**16 + 4)
    with pytest.raises(ValueError, match="cannot be unpacked"):
        reader.read(2**16 + 4)


@pytest.mark.parametrize("layout", ["data/{}-00000-of-00001.parquet", "en/{}.clean/0.arrow"])
def test_a_folder_of_several_splits_is_refused_with_hints_that_work(clips, layout):
    train, test, *_ = clips
    for split, key in (("train", train), ("test", test)):
        name = "contest/" + layout.format(split)
        os.makedirs(os.path.dirname(name), exist_ok=True)
        write_table(name, {"audio": cells_of([key])})
    said = refusal("contest")
    assert "contest has the splits test, train" in said
    one, every = said.split("'")[1::2]
    assert (list(extract(one)), list(extract(every))) == ([train], [test, train])
