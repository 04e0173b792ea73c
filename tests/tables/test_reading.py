import multiprocessing
import os
import pickle
import struct
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kaldiio
import numpy as np
import pytest

import featkit
from tests.support.backends import need
from tests.support.files import assert_same, refused, run, store, table_of, write
from tests.support.kaldi import kaldi, read_ark


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Disguised:
    def __reduce__(self):
        return np.ones, ((2, 3),)


def saved_in(form, value):
    if form == "a.pt":
        need("torch")
        import torch

        torch.save({"k": value}, form)
    elif form == "a.ark":
        kaldiio.save_ark(form, {"k": value}, write_function="pickle")
    elif form == "a.npy":
        np.save(form, {"k": value})
    else:
        write(form, pickle.dumps({"k": value}))
    return form


@pytest.mark.parametrize("form", ["a.pkl", "a.npy", "a.pt", "a.ark"])
def test_a_pickle_that_names_code_runs_only_when_trusted(form):
    assert "--trust-pickle" in refused(table_of, saved_in(form, Trap()))
    assert not Path("ran").exists()
    assert "--trust-pickle" in refused(table_of, saved_in(form, Disguised()))
    run("convert", "--trust-pickle", form, "out.ark")
    assert table_of("out.ark")["k"].shape == (2, 3)


def test_commands_in_an_scp_run_only_when_allowed(feats):
    write("a.scp", "utt touch ran; tail -c +11 feats.ark |\n")
    assert "allow_commands=True" in refused(table_of, "a.scp")
    assert "allow_commands=True" in refused(featkit.load, "touch ran |")
    run("convert", "--no-commands", "--skip-bad=all", "a.scp", "out.ark", status=1)
    assert not Path("ran").exists()
    run("convert", "a.scp", "out.ark")
    np.testing.assert_array_equal(featkit.load("out.ark"), feats["spk1-utt1"])


@pytest.mark.parametrize("span", ["0:9", "5:5,2:4", ":,79:79", "150:158", "0:9,:"])
def test_ranges_equal_kaldis(feats, span):
    kaldi("copy-feats", f"scp:{write('a.scp', f'utt feats.ark:10[{span}]')}", "ark:theirs.ark")
    assert_same(table_of("a.scp"), read_ark("theirs.ark"))
    np.testing.assert_array_equal(
        featkit.load(f"feats.ark:10[{span}]"), read_ark("theirs.ark")["utt"]
    )


@pytest.mark.parametrize("span", ["150:159", "9:0", "0:9,0:80", "156:157", "a:b", "0:1:2"])
def test_a_range_that_does_not_fit_is_refused(feats, span):
    assert f"[{span}]" in refused(featkit.load, f"feats.ark:10[{span}]")


@pytest.mark.parametrize("output", ["a.ark", "ark,t:a.ark", "a.npz", "a.pkl", "a.npy", "htk:a"])
@pytest.mark.parametrize("lost", [3, 200])
def test_a_truncated_file_is_refused(output, lost):
    store(output, {"utt": np.ones((30, 20), "f4")})
    name = "a/utt.htk" if output == "htk:a" else output.split(":")[-1]
    os.truncate(name, os.path.getsize(name) - lost)
    for source in [name] + [f"ark:cat {name} |"] * name.endswith(".ark"):
        message = refused(table_of, source)
        assert name in message and ("utt at byte 4" in message or not name.endswith(".ark"))


@pytest.mark.parametrize("source", ["huge.ark", "ark:cat huge.ark |"])
@pytest.mark.parametrize("rows", [2**31 - 1, 2**24, -1])
def test_a_header_that_claims_too_much_allocates_nothing(source, rows):
    write("huge.ark", b"utt \0BFM " + struct.pack("<bibi", 4, rows, 4, 80) + bytes(999))
    tracemalloc.start()
    assert "utt at byte 4" in refused(table_of, source)
    assert tracemalloc.get_traced_memory()[1] < 20e6
    tracemalloc.stop()


@pytest.mark.parametrize("form", ["ark", "ark,t"])
def test_every_stale_offset_is_refused(form):
    store(f"{form}:a.ark", {"utt": np.arange(12.0).reshape(3, 4), "two": np.ones((2, 2))})
    right = {4, Path("a.ark").read_bytes().index(b"two ") + 4}
    near = {offset + 1 for offset in right} if form == "ark,t" else set()  # Just before the [.
    for offset in set(range(1, os.path.getsize("a.ark") + 3)) - right - near:
        assert f"a.scp:1: utt: a.ark:{offset}: " in refused(
            table_of, write("a.scp", f"utt a.ark:{offset}")
        )


def test_a_flipped_bit_in_an_npz_is_refused():
    contents = bytearray(Path(store("a.npz", {"utt": np.ones((30, 20))})).read_bytes())
    contents[1000] ^= 1
    assert "checksum" in refused(table_of, write("a.npz", contents))


@pytest.mark.parametrize("form", ["plain", "transposed", "view"])
def test_a_flipped_bit_in_a_pt_is_refused(form):
    need("torch")
    import torch

    values = torch.arange(600.0).reshape(30, 20)
    tensor = {"plain": values, "transposed": values.T, "view": values[4:9]}[form]
    torch.save({"utt": tensor, "empty": values[:0], "one": torch.tensor(3)}, "a.pt")
    assert_same(table_of("a.pt"), {"utt": tensor.numpy(), "empty": np.ones((0, 20)), "one": 3})
    sound = Path("a.pt").read_bytes()
    for place in (sound.index(b"utt"), sound.index(struct.pack("<f", 101))):
        write("a.pt", sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        assert "checksum" in refused(table_of, "a.pt")
        assert "checksum" in refused(lambda: featkit.open_table("a.pt").rows("utt", 1, 2))


def test_a_pt_is_read_tensor_by_tensor_and_may_have_no_checksums(monkeypatch):
    need("torch")
    import torch

    table = {f"utt{n}": np.full((9, 4), n + 0.5, "f4") for n in range(3)}
    sound = Path(store("a.pt", table)).read_bytes()
    opened = featkit.open_table(write("a.pt", sound.replace(table["utt1"].tobytes(), bytes(144))))
    assert (opened["utt2"] == 2.5).all() and "checksum" in refused(opened.get, "utt1")
    monkeypatch.setattr(torch.serialization, "get_crc32_options", lambda: False)
    assert Path(store("a.pt", table)).read_bytes() != sound
    assert_same(table_of("a.pt"), table)


def test_no_npy_header_is_read_that_numpy_refuses():
    sound = Path(store("a.npy", {"a": np.ones((3, 2), "f4")})).read_bytes()
    for place in range(6, 128):
        for byte in {0x80, 0x0B, ord("*")} - {sound[place]}:
            write("a.npy", sound[:place] + bytes([byte]) + sound[place + 1 :])
            with pytest.raises(Exception):  # noqa: B017
                np.load("a.npy")
            refused(table_of, "a.npy")
    facts = b"{'shape':(3L,2L),'fortran_order':False,\n 'descr':'<f4'}\n"
    write("a.npy", sound[:8] + struct.pack("<H", len(facts)) + facts + sound[128:])
    assert featkit.load("a.npy").tolist() == [[1, 1]] * 3


def test_a_key_that_comes_twice_is_refused(feats):
    write("twice.ark", Path("feats.ark").read_bytes() * 2)
    write("twice.scp", Path("feats.scp").read_bytes() * 2)
    assert "comes twice" in refused(table_of, "twice.ark")
    assert "twice.scp:5: spk1-utt1 is on line 1 too" in refused(featkit.open_table, "twice.scp")


def test_an_scp_as_people_save_it_equals_the_clean_one(feats):
    text = Path("feats.scp").read_text()
    for saved in ("\ufeff" + text, text.replace("\n", " \r\n\n"), text.replace(" ", "\t").strip()):
        assert_same(featkit.open_table(write("saved.scp", saved)), feats)
    write("saved.scp", "\n\n" + text + "last gone.ark:1\n")
    assert "saved.scp:7: last" in refused(table_of, "saved.scp")


def test_keys_with_one_hash_are_told_apart():
    first, second, absent = "plumless", "buckeroo", "utt"
    assert zlib.crc32(first.encode()) == zlib.crc32(second.encode())
    table = {first: np.ones((1, 1)), second: np.zeros((1, 1))}
    store("a.ark", table, "a.scp")
    opened = featkit.open_table("a.scp")
    assert_same(opened, table)
    assert absent not in opened and 3 not in opened and opened.get(absent) is None


@pytest.mark.parametrize("output", ["a.ark", "a.npy", "a.npz", "htk:a", "compressed"])
def test_a_shape_or_a_few_rows_are_read_without_the_rest(output):
    matrix = np.arange(100_000 * 20, dtype="f4").reshape(-1, 20)
    if output == "compressed":
        featkit.convert(store("b.ark", {"a": matrix}), output := "a.ark", compress=True)
        matrix = featkit.load(output)
    else:
        store(output, {"a": matrix})
    tracemalloc.start()
    table = featkit.open_table(output)
    assert table.shape("a") == matrix.shape and (table.rows("a", -20, -10) == matrix[-20:-10]).all()
    assert tracemalloc.get_traced_memory()[1] < 200_000
    tracemalloc.stop()


_shared = {}


def _right(number):
    return bool((_shared["table"][f"utt{number}"] == number).all())


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("output", ["a.ark", "npy:a", "a.npz"])
def test_one_table_serves_threads_and_forks_with_few_open_files(output):
    store(output, {f"utt{i}": np.full((50 + i, 40), i, "f4") for i in range(200)})
    before = len(os.listdir("/dev/fd"))
    _shared["table"] = table = featkit.open_table(output)
    order = np.random.default_rng(0).integers(200, size=2000).tolist()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(_right, order))
    assert len(os.listdir("/dev/fd")) - before <= 32
    with multiprocessing.get_context("fork").Pool(3) as workers:
        assert all(workers.map(_right, order, 10))
    table["utt3"][:] = 0
    assert pickle.loads(pickle.dumps(table))["utt3"].min() == table["utt3"].min() == 3


def test_load_gives_float32_by_the_rule_of_each_format():
    need("torch")
    samples = np.array([-32768, 16384], "i2")
    for output, expected in [
        ("a.npy", [-1, 0.5]),
        ("a.pkl", [-1, 0.5]),
        ("a.pt", samples),
        ("a.ark", samples),
    ]:
        loaded = featkit.load(store(output, {"k": samples}))
        assert loaded.dtype == np.float32 and loaded.tolist() == list(expected)
        assert next(featkit.read(output))[1].tolist() == samples.tolist()
    assert featkit.load(store("a.npy", {"k": np.ones((2, 3, 4), "f8")})).shape == (2, 3, 4)
    for dtype in ("u1", "?", "c8"):
        with pytest.raises(TypeError):
            featkit.load(store("a.npy", {"k": np.ones(2, dtype)}))


def test_load_takes_a_key_where_there_are_several(feats):
    assert "holds 4 arrays" in refused(featkit.load, "feats.ark")
    assert "no key nobody" in refused(featkit.load, "feats.scp", "nobody")
    for source in ("feats.ark", "scp:feats.scp", ".", "ark:cat feats.ark |"):
        np.testing.assert_array_equal(featkit.load(source, "spk2-utt1"), feats["spk2-utt1"])


def test_an_index_of_an_archive_that_was_written_again_in_another_order_is_refused():
    table = {"utt-a": np.ones((5, 3), "f4"), "utt-b": np.zeros((5, 3), "f4")}
    store("a.ark", table, "a.scp")
    first, second = Path("a.scp").read_text().split()[1::2]
    write("renamed.scp", f"utt-a {first}\ncopy {first}\nnew {second}\n")
    assert list(table_of("renamed.scp")) == ["utt-a", "copy", "new"]
    store("a.ark", dict(reversed(table.items())))
    assert "the archive has utt-b at this offset" in refused(table_of, "a.scp")


def test_extra_arrays_in_a_file_or_a_subfolder_are_refused():
    write("two.pkl", pickle.dumps(np.ones(2)) * 2)
    assert "more follows its first value" in refused(table_of, "two.pkl")
    store("npy:top", {"a": np.ones(2)})
    store("npy:top/speaker", {"b": np.ones(2)})
    assert "top/speaker holds arrays too" in refused(table_of, "top")


@pytest.mark.parametrize("name", ["a.fea", "a.feats", "a.pickle", "a.p"])
def test_what_is_written_under_any_name_reads_back(feats, name):
    assert_same(table_of(store(name, feats)), feats)


def test_load_does_not_scale_64_bit_integers_as_samples():
    np.save("ids.npy", np.array([[10, 11]]))
    assert featkit.load("ids.npy").tolist() == [[10, 11]]


@pytest.mark.parametrize("output", ["a.ark", "ark,t:a.ark"])
def test_the_first_key_may_be_a_bracket(output):
    store(output, table := {"[": np.ones((2, 2), "f4")})
    assert_same(table_of("a.ark"), table)


def test_a_table_outlives_a_change_of_folder(feats):
    table = featkit.open_table("feats.scp")
    os.chdir("clips")
    assert_same(table, feats)


@pytest.mark.parametrize("value", [b"[ \x1f ]\n", b"\xa0\n", b"[\n 1 2\n 3 ]\n"])
def test_text_that_is_not_rows_of_numbers_is_refused(value):
    assert "not rows of numbers" in refused(table_of, write("a.ark", b"utt " + value))
