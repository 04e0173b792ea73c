"""A table that changes under its reader gives an error, or the old data throughout."""

import multiprocessing
import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit._io import snapshots, stores
from featkit._tables import ark_reader, scp_reader
from featkit.training import FeatureDataset
from tests.support.backends import need
from tests.support.files import assert_same, bash, refused, store, wav_bytes, write

CHANGED = "changed while it was being read"


def table(value):
    return {f"utt{n}": np.full((9, 4), value, "f4") for n in range(3)}


def tick():
    time.sleep(0.02)  # Files may be stamped by a coarse clock.


def overwrite(name, contents):
    tick()
    with open(name, "r+b") as file:
        file.write(contents)
        file.truncate()


def make(source, value):
    """Under an scp, each key has an archive of its own."""
    tick()
    if source == "pack":
        featkit.pack(store("plain.ark", table(value)), source, shard_size=1)
    elif source == "a.scp":
        os.makedirs("data", exist_ok=True)
        for key, matrix in table(value).items():
            store(f"data/{key}.ark", {key: matrix})
        if not os.path.exists(source):
            write(source, "".join(f"{key} data/{key}.ark:5\n" for key in table(value)))
    else:
        store("npy:data" if source == "data" else source, table(value))
    return source


@pytest.mark.parametrize("form", ["plain", "compressed", "text", "scp", "a.npz", "a.pt"])
@pytest.mark.parametrize("how", ["overwritten", "backdated", "cut between entries"])
def test_a_file_that_is_written_to_while_it_is_read_is_refused(form, how, monkeypatch):
    monkeypatch.setattr(ark_reader, "_BYTES_BETWEEN_CHECKS", 1)
    if form == "a.pt":
        need("torch")
    name = form if "." in form else "a.ark"
    flags = {"compressed": {"compress": True}, "text": {"binary": False}}.get(form, {})
    featkit.convert(store("b.ark", table(2)), name, **flags)
    other = Path(name).read_bytes()
    featkit.convert(store("b.ark", table(1)), name, "a.scp" if form == "scp" else None, **flags)
    entries, before = featkit.read("a.scp" if form == "scp" else name), os.stat(name)
    next(entries)
    overwrite(name, other[: len(other) // 3] if how == "cut between entries" else other)
    if how == "backdated":
        os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns - 10**9))
    assert CHANGED in refused(list, entries)


@pytest.mark.parametrize("count", [3, 30])
def test_no_matrix_is_given_before_its_file_is_checked(count, monkeypatch):
    def read_then_overwrite(*arguments, read=os.preadv):
        monkeypatch.setattr(os, "preadv", read)
        done = read(*arguments)
        overwrite("a.ark", other)
        return done

    ones, twos = ({f"u{n}": np.full((99, 80), x, "f4") for n in range(count)} for x in (1, 2))
    other, entries = Path(store("b.ark", twos)).read_bytes(), featkit.read("ark:a.ark")
    store("a.ark", ones)
    monkeypatch.setattr(os, "preadv", read_then_overwrite)
    with pytest.raises(featkit.DataError, match=CHANGED):
        next(entries)


def test_a_job_does_not_skip_the_entries_of_an_archive_that_changed():
    many = {f"utt{n}": np.ones((4000, 80), "f4") for n in range(20)}
    store("a.ark", many, "a.scp")

    def progress(*_):
        os.truncate("a.ark", 9)

    with pytest.raises(featkit.DataError, match=CHANGED):
        featkit.convert("a.scp", "out.ark", skip_bad="all", jobs=1, progress=progress)


def test_an_archive_of_audio_that_is_replaced_after_it_was_listed_is_refused():
    def entries(value):
        return b"".join(b"u%02d %s" % (n, wav_bytes([value] * 400_000)) for n in range(12))

    def progress(*_):
        os.replace(write("new", other), "wav.ark")

    other = entries(2)
    os.utime(write("wav.ark", entries(1)), (9, 9))
    with pytest.raises(featkit.DataError, match=CHANGED):
        featkit.extract_fbank("wav.ark", "out.ark", jobs=1, device="cpu", progress=progress)


@pytest.mark.parametrize(
    "change",
    [
        lambda: os.rename("a.ark", "b.ark"),
        lambda: os.link("a.ark", "b.ark"),
        lambda: os.chmod("a.ark", 0o400),
        lambda: os.remove("a.ark"),
        lambda: make("a.ark", 2),
    ],
)
def test_a_reader_that_still_has_the_old_bytes_goes_on(change):
    opened = featkit.open_table(make("a.ark", 1))
    tick()
    change()
    assert_same(opened, table(1))
    assert opened.rows("utt1", 2, 3).tolist() == [[1] * 4]


HARMLESS = [
    "chmod -R u+r data",
    "chown -R $(id -u) data",
    "cp -al data snapshot",
    "cp -al data snapshot; rm -r snapshot",
    "for x in data/*; do touch -r $x $x; done",  # as tar --atime-preserve does
]


@pytest.mark.parametrize("few", [1, 4096])
@pytest.mark.parametrize("change", HARMLESS)
@pytest.mark.parametrize("source", ["a.scp", "data"])
def test_backups_and_new_modes_do_no_harm(source, change, few, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_STAMPED_FILES", few)
    opened = featkit.open_table(make(source, 1))
    pickled, _ = pickle.dumps(opened), opened["utt0"]
    tick()
    assert bash(change).returncode == 0
    assert_same(opened, table(1))
    assert_same(pickle.loads(pickled), table(1))


@pytest.mark.parametrize(
    ("change", "few"),
    [
        *((x, few) for x in ("cp -alf older/. data/", "mv older/* data") for few in (1, 4096)),
        ("cp -al data snapshot; cp -p older/* data", 4096),
    ],
)
@pytest.mark.parametrize("source", ["a.scp", "data"])
def test_an_older_file_in_the_place_of_an_unread_one_is_refused(source, change, few, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_STAMPED_FILES", few)
    make(source, 2)
    os.rename("data", "older")
    opened = featkit.open_table(make(source, 1))
    tick()
    assert bash(change).returncode == 0
    assert CHANGED in refused(opened.get, "utt1")


def test_a_folder_is_still_watched_after_thousands_of_files():
    with featkit.write("npy:many", "a.scp", no_sync=True) as out:
        for number in range(snapshots.MAX_STAMPED_FILES + 1):
            out[f"{number}"] = np.ones(1)
    make("data", 2)
    os.rename("data", "older")
    make("data", 1)
    write("a.scp", Path("a.scp").read_text() + "a data/utt0.npy\nb data/utt1.npy\n")
    entries = featkit.read("a.scp")
    assert "a" in (key for key, _ in entries)
    os.rename("data", "away")
    os.rename("older", "data")
    with pytest.raises(featkit.DataError, match=CHANGED):
        next(entries)


def test_an_scp_that_is_made_again_just_after_it_was_read_is_refused(monkeypatch):
    def read_then_replace(*arguments, read=scp_reader.KeyIndex):
        index = read(*arguments)
        store("a.ark", table(2), "a.scp")
        return index

    store("a.ark", table(1), "a.scp")
    monkeypatch.setattr(scp_reader, "KeyIndex", read_then_replace)
    with pytest.raises(featkit.DataError, match=f"a.scp {CHANGED}"):
        featkit.open_table("a.scp")


def test_a_pack_that_is_made_again_is_not_called_damaged():
    dataset = FeatureDataset(make("pack", 1))
    make("pack", 2)
    assert "the pack pack was made again" in refused(dataset.__getitem__, 0)


def test_a_table_pickled_with_the_older_form_of_snapshot_opens():
    opened = featkit.open_table(make("a.scp", 1))
    kind, arguments, ((machine, since, _), stamp) = opened.__reduce__()
    paths = [os.getcwdb() + x for x in (b"/", b"/data/", b"/data/utt0.ark")]
    state = (machine, since, {path: os.stat(path) for path in paths}), stamp
    for value, expected in [(1, [1] * 3), (2, [None] * 3)]:
        if value == 2:
            make("a.scp", 2)
        (copy := kind(*arguments)).__setstate__(state)
        assert _values(copy) == expected


def _values(opened):
    """What each record gives: its first value, or None for an error."""
    found = []
    for row in range(3):
        try:
            is_dataset = isinstance(opened, FeatureDataset)
            found.append((opened[row]["feats"] if is_dataset else opened[f"utt{row}"])[0, 0])
        except featkit.DataError:
            found.append(None)
    return found


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("opener", [featkit.open_table, FeatureDataset])
@pytest.mark.parametrize("source", ["a.ark", "a.scp", "data", "a.npz", "a.pkl", "pack"])
def test_a_table_that_is_made_again_never_gives_the_new_data(source, opener, monkeypatch):
    monkeypatch.setattr(stores, "MAX_OPEN_FILES", 1)
    untouched, used = opener(make(source, 1)), opener(source)
    pickled = pickle.dumps(untouched)
    assert _values(used) == _values(pickle.loads(pickled)) == [1, 1, 1]
    make(source, 2)
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    worker = context.Process(target=lambda: queue.put(_values(untouched)))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    for values in (queue.get(), _values(used), _values(untouched)):
        assert set(values) <= {1, None}
    for copy in (pickled, pickle.dumps(used)):
        assert _values(pickle.loads(copy)) == [None] * 3
    assert _values(opener(source)) == [2, 2, 2]


@pytest.mark.parametrize("source", ["a.scp", "data"])
def test_a_folder_swapped_for_an_older_one_is_refused(source):
    make(source, 2)
    os.rename("data", "older")
    opened = featkit.open_table(make(source, 1))
    assert opened["utt0"][0, 0] == 1
    os.rename("data", "away")
    os.rename("older", "data")
    assert CHANGED in refused(opened.get, "utt1")


def test_files_that_are_linked_or_dated_in_the_future_are_not_taken_for_new():
    make("a.scp", 1)
    os.utime("data/utt0.ark", (2**32, 2**32))
    opened = featkit.open_table("a.scp")
    tick()
    os.link("data/utt1.ark", "backup")
    assert_same(opened, table(1))


@pytest.mark.parametrize("source", ["a.ark", "a.scp", "pack"])
def test_a_pickled_table_opens_a_copy_of_its_files_on_another_machine(source, monkeypatch):
    os.mkdir("first")
    os.chdir("first")
    make(source, 1)
    shutil.copytree(".", "../second")
    pickled, here = pickle.dumps(FeatureDataset(source)), os.getcwd()
    os.rename(here, "../away")
    os.rename("../second", here)
    os.chdir(here)
    monkeypatch.setattr(snapshots.os, "uname", lambda: os.uname_result(["other"] * 5))
    assert _values(pickle.loads(pickled)) == [1, 1, 1]


@pytest.mark.parametrize("name", ["text", "labels", "vocab"])
def test_an_unpickled_dataset_refuses_lists_that_have_changed(name):
    lists = {x: write(x, "utt0 a\nutt1 b\nutt2 a\n") for x in ("text", "labels")}
    write("vocab", "<s>\n</s>\n<unk>\na\n")
    pickled = pickle.dumps(FeatureDataset(make("a.ark", 1), vocab="vocab", **lists))
    write(name, Path(name).read_text().replace("a\n", "b\n"))
    assert CHANGED in refused(list, pickle.loads(pickled))
