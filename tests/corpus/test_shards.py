"""Tar shards, and the ways to name shards of any kind."""

import gzip
import os
import shutil
import tarfile
from pathlib import Path

import pytest

import featkit
from featkit._corpus.shards import tar
from tests.support.corpora import expected, shard_members, tar_bytes, with_lists, write_parquet
from tests.support.dask import dask_cluster
from tests.support.data_dirs import read_list
from tests.support.files import (
    assert_same,
    bash,
    extract,
    refusal,
    refused,
    run,
    table_of,
    wav_bytes,
    write,
)
from tests.support.oracles import need


def write_shards(keys, ending):
    os.makedirs("shards", exist_ok=True)
    for number in (0, 1):
        name, own = f"shards/s{number:03d}.{ending}", list(keys)[2 * number :][:2]
        if ending == "parquet":
            need("pyarrow")
            write_parquet(name, own, row_group_size=1)
        else:
            data = tar_bytes(shard_members(own))
            write(name, gzip.compress(data) if ending.endswith("gz") else data)
    return f"shards/s{{000..001}}.{ending}"


ENDINGS = pytest.mark.parametrize("ending", ["tar", "tar.gz", "parquet"])


@ENDINGS
def test_a_range_a_list_and_a_folder_of_shards(clips, ending):
    pattern = write_shards(clips, ending)
    write("shards/data.list", f"\ufeffs000.{ending}\r\n\r\ns001.{ending}")
    for audio in (
        pattern,
        "shards/data.list",
        write("range.list", pattern),
        "shards",
        f"shards/s*.{ending}",
    ):
        table, texts, _ = with_lists(audio)
        assert_same(table, expected(clips))
        assert texts == {key: f"words of {key}" for key in clips}
    assert (
        featkit.inspect(pattern)["utterances"]
        == featkit.compute_cmvn("shards", "x").utterances
        == 4
    )
    assert f"the shard shards/s002.{ending} is missing" in refusal(pattern.replace("001", "002"))


@ENDINGS
def test_shards_go_in_parts_which_notice_a_change(clips, ending):
    pattern = write_shards(clips, ending)
    for made in (3, 0):
        summary = featkit.extract_fbank(pattern, "p.JOB.ark", "p.scp", parts=3, write_text="text")
        assert_same(table_of("p.scp"), expected(clips))
        assert summary.parts_made == made and list(read_list("text")) == list(clips)
    os.utime(f"shards/s001.{ending}", ns=(1, 1))
    assert 0 < featkit.extract_fbank(pattern, "p.JOB.ark", "p.scp", parts=3).parts_made < 3


@ENDINGS
def test_segments_of_shards_in_any_order(clips, ending):
    cuts = [(key, half) for half in (0, 1) for key in reversed(clips)]
    write("segments", "".join(f"{key}-{n} {key} {n / 2} {n / 2 + 0.5}\n" for key, n in cuts))
    wanted = expected({f"{key}-{n}": clips[key][8000 * n :][:8000] for key, n in cuts})
    assert_same(extract(write_shards(clips, ending), segments="segments"), wanted)


@pytest.mark.slow
def test_shards_of_every_kind_in_local_processes_and_on_dask(clips, tmp_path_factory):
    need("distributed")
    for ending in ("tar", "tar.gz", "parquet"):
        write_shards(clips, ending)
    write("a.list", "shards/s000.tar\nshards/s001.parquet\n")
    write("b.list", "shards/s000.tar.gz\npipe:cat shards/s001.tar\n")
    with dask_cluster(tmp_path_factory.mktemp("dask"), workers=1) as (address, _):
        for name in "ab":
            for number, how in enumerate([["--scheduler", address], ["--jobs", 4]]):
                run("fbank", "--parts", 3, *how, f"{name}.list", f"{name}{number}.JOB.ark", "p.scp")
                assert_same(table_of("p.scp"), expected(clips))


@pytest.mark.parametrize("parts", [[], ["--parts", 2]])
def test_shards_joined_by_cat_come_through_a_pipe(clips, parts):
    write_shards(clips, "tgz")
    data = b"".join(path.read_bytes() for path in sorted(Path("shards").iterdir()))
    run("fbank", *parts, "--write-text", "text", "-", "p.JOB.ark", "p.scp", input=data)
    assert_same(table_of("p.scp"), expected(clips))
    assert list(read_list("text")) == list(clips)


def test_a_list_of_shards_may_have_commands_but_no_urls(clips):
    write_shards(clips, "tar")
    write("list", "pipe:cat shards/s000.tar\ncat shards/s001.tar |\n")
    assert_same(extract("list"), expected(clips))
    assert "list:1: `cat shards/s000.tar`: it is a command" in refusal("list", allow_commands=False)
    assert "exited with status 3" in refusal(write("list", "pipe:cat shards/s000.tar; exit 3"))
    assert "pipe:curl -sSfL https://x.invalid/a.tar" in refusal(
        write("list", "https://x.invalid/a.tar")
    )


def test_wenets_own_shard(samples_folder):
    path = samples_folder / "wenet-shard.tar"
    table, texts, _ = with_lists(path)
    with tarfile.open(path) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    assert len(table) == 2
    for key in table:
        assert texts[key] == files[f"{key}.txt"].decode().strip()
        assert (table[key] == featkit.FrontEnd()(files[f"{key}.wav"])).all()


def test_webdatasets_own_shard(clips):
    need("webdataset")
    import webdataset

    with webdataset.TarWriter("x.tar") as writer:
        for key in clips:
            audio, notes = Path(f"clips/{key}.wav").read_bytes(), {"text": key, "speaker": key[:4]}
            writer.write({"__key__": f"a/{key}", "wav": audio, "json": notes, "cls": 1})
    table, texts, speakers = with_lists("x.tar")
    assert_same(table, expected({f"a/{key}": samples for key, samples in clips.items()}))
    assert list(texts.values()) == list(clips) and set(speakers.values()) == {"spk1", "spk2"}


def test_a_folder_that_tar_has_packed_in_any_order(clips):
    members = shard_members(clips)
    names = sorted(members, key=lambda name: (name[-3:], name), reverse=True)
    os.mkdir(folder := "d" * 150)
    for name in names:
        write(f"{folder}/{name}", members[name])
    for form in ("gnu", "pax", "ustar"):
        assert not bash(
            f"tar --format={form} -cf x.tar {' '.join(f'./{folder}/{x}' for x in names)}"
        ).returncode
        _, texts, _ = with_lists("x.tar")
        assert texts == {f"{folder}/{key}": f"words of {key}" for key in clips}


@pytest.mark.parametrize("packing", [bytes, gzip.compress])
def test_notes_may_come_long_after_their_audio(clips, packing, monkeypatch):
    members = dict(sorted(shard_members(clips).items(), key=lambda x: x[0][-1] == "t"))
    members |= {f"{key}.json": b'{"speaker": "%s"}' % key[:4].encode() for key in clips}
    _, texts, speakers = with_lists(write("x.tar", packing(tar_bytes(members))))
    assert (texts["spk2-utt1"], speakers["spk2-utt1"]) == ("words of spk2-utt1", "spk2")
    monkeypatch.setattr(tar, "_MAX_WAITING", 2)
    assert "spk1-utt1.txt: it stands too far behind" in refusal("x.tar", write_utt2spk="x")


@pytest.mark.parametrize("order", [1, -1])
def test_plain_and_gzipped_shards_in_one_list(clips, order):
    write_shards(clips, "tar"), write_shards(clips, "tgz")
    table = extract(write("list", "\n".join(["shards/s000.tar", "shards/s001.tgz"][::order])))
    assert_same(dict(sorted(table.items())), expected(clips))


def test_a_command_must_send_the_same_shard_again_and_is_watched_for_change(clips):
    keys, members = (
        list(clips),
        {f"{n}.wav": wav_bytes(x[:8000]) for n, x in enumerate(clips.values())},
    )
    write("a.tar", tar_bytes(members))
    write("b.tar", tar_bytes(dict(zip(members, reversed(members.values()), strict=True))))
    write("list", "pipe:cat [a].tar")
    options = {"parts": 1, "allow_commands": True}
    featkit.extract_fbank("list", "p.JOB.ark", "p.scp", **options)
    shutil.copy("a.tar", "old.tar"), shutil.copy("b.tar", "a.tar")
    assert featkit.extract_fbank("list", "p.JOB.ark", "p.scp", **options).parts_made == 1
    assert (table_of("p.scp")["0"] == featkit.fbank(clips[keys[-1]][:8000])).all()
    write("list", "pipe:cat a.tar; cp old.tar a.tar")
    with pytest.raises(featkit.DataError, match="changed while it was being read"):
        featkit.extract_fbank("list", "q.JOB.ark", "q.scp", **options)


def test_the_rejects_of_a_stream_keep_its_order(clips):
    members = shard_members(clips) | {"spk1-utt1.wav": b"junk"}
    del members["spk2-utt1.txt"]
    write("x.tgz", gzip.compress(tar_bytes(members)))
    extract("x.tgz", write_text="text", skip_bad=2, rejects="rejects", jobs=4)
    assert [x.split()[0] for x in Path("rejects").read_text().splitlines()] == [
        "spk1-utt1",
        "spk2-utt1",
    ]


@ENDINGS
def test_second_shard_of_a_shell_glob_is_not_taken_for_the_output(clips, ending):
    write_shards(clips, ending)
    for names in (sorted(Path("shards").iterdir()), sorted(Path("clips").iterdir())[:3]):
        assert "is not replaced" in refused(featkit.extract_fbank, *names)


def test_webdatasets_members_with_two_dots_share_their_text(clips):
    audio = Path("clips/spk1-utt1.wav").read_bytes()
    write(
        "x.tar", tar_bytes({"d.1/a.clean.wav": audio, "d.1/a.noisy.wav": audio, "d.1/a.txt": b"hi"})
    )
    assert with_lists("x.tar")[1] == {"d.1/a.clean": "hi", "d.1/a.noisy": "hi"}


def test_a_member_is_never_written_to_disk(clips):
    audio = Path("clips/spk1-utt1.wav").read_bytes()
    write("clips/x.tar", tar_bytes({"../up.wav": audio, "a.b.c.wav": audio}))
    before = set(Path().rglob("*"))
    assert list(extract("clips/x.tar")) == ["../up", "a.b.c"]
    assert set(Path().rglob("*")) - before == {Path("out.ark"), Path(".out.ark.featkit-info")}


@pytest.mark.parametrize("packing", [bytes, gzip.compress])
def test_a_shard_that_is_cut_or_damaged_is_never_skipped(clips, packing):
    data = tar_bytes(shard_members(clips))
    with tarfile.open(write("x.tar", data)) as archive:
        third = archive.getmembers()[2].offset
    for broken, cause in [
        (data[:third], "no end mark"),
        (data[: third + 100], "truncated"),
        (data[: third - 2000], "truncated"),
        (data[:third] + b"X" + data[third + 1 :], f"at byte {third}: damaged"),
        (data[:third] + bytes(len(data) - third), "all zeros"),
        (data + data, "comes twice"),
    ]:
        assert cause in refusal(write("x.tar", packing(broken)), skip_bad="all")


def test_a_text_without_audio_is_an_error_if_other_texts_have_audio(clips):
    members = shard_members(clips)
    del members["spk1-utt2.wav"]
    assert "x.tar: spk1-utt2 has a .txt file, but no audio" in refusal(
        write("x.tar", tar_bytes(members))
    )
    assert len(extract("x.tar", skip_bad=1)) == 3
    write(
        "x.tar", tar_bytes({"README.txt": b"a", "a.wav": members["spk1-utt1.wav"], "a.cls": b"1"})
    )
    assert featkit.extract_fbank("x.tar", "x.ark").other_files == ((".cls", 1), (".txt", 1))


def test_bad_audio_and_a_link_in_a_shard_are_named(clips):
    write("clips/bad.wav", Path("clips/spk1-utt1.wav").read_bytes()[:999])
    os.symlink("spk1-utt1.wav", "clips/link.wav")
    shutil.make_archive("x", "tar", "clips")
    featkit.extract_fbank("x.tar", "x.ark", skip_bad=2, rejects="rejects")
    rejects = dict(line.split("\t") for line in Path("rejects").read_text().splitlines())
    assert "truncated" in rejects["bad"] and "is a link" in rejects["link"]
