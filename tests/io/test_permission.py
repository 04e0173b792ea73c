"""Which files may run shell commands."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

import featkit
from tests.support.data_dirs import make_data_dir
from tests.support.files import refused, run, table_of, write
from tests.support.oracles import need

pytestmark = pytest.mark.usefixtures("feats")

AUDIO = "touch RAN; cat clips/spk1-utt1.wav |"


def has_run():
    found = os.path.exists("RAN")
    Path("RAN").unlink(missing_ok=True)
    return found


def _parquet():
    need("pyarrow")
    import pyarrow as pa
    import pyarrow.parquet

    pyarrow.parquet.write_table(pa.table({"id": ["u"], "audio": [AUDIO]}), "m.parquet")
    return "m.parquet"


def _shard_list(name="shards"):
    with tarfile.open("s.tar", "w") as shard:
        shard.add("clips/spk1-utt1.wav", "u.wav")
    return write(name, "pipe:touch RAN; cat s.tar\n")


def _recordings():
    source = {"type": "command", "channels": [0], "source": AUDIO.removesuffix(" |")}
    frames = (os.path.getsize("clips/spk1-utt1.wav") - 44) // 2
    facts = {"sampling_rate": 16000, "num_samples": frames, "duration": frames / 16000}
    return write("r.jsonl", json.dumps({"id": "u", "sources": [source], **facts}) + "\n")


LISTS = {"wav.scp": lambda: write("list.scp", f"u {AUDIO}\n"), "shard list": _shard_list}
MANIFESTS = {
    "NeMo": lambda: write("m.json", json.dumps({"audio_filepath": AUDIO}) + "\n"),
    "WeNet": lambda: write("data.list", json.dumps({"key": "u", "wav": AUDIO}) + "\n"),
    "table": lambda: write("m.tsv", f"id\tpath\nu\t{AUDIO}\n"),
    "lhotse": _recordings,
    "Parquet": _parquet,
    "Parquet in a shard list": lambda: write("shards", f"{_parquet()}\n"),
    "a wav.scp with a manifest's name": lambda: write("train.tsv", f"u {AUDIO}\n"),
    "a shard list with a manifest's name": lambda: _shard_list("train.jsonl"),
}


@pytest.mark.parametrize("form", MANIFESTS)
def test_a_manifests_commands_need_allow_commands(form):
    name = MANIFESTS[form]()
    said = run("fbank", "--skip-bad=all", name, "o.ark", status=1).stderr
    assert "--allow-commands" in said and not has_run() and not os.path.exists("o.ark")
    for function, output in ((featkit.pack, "pack"), (featkit.compute_cmvn, "stats")):
        refused(function, name, output, features="fbank", allow_commands="lists")
    refused(featkit.extract_fbank, name, "o.JOB.ark", "o.scp", parts=2, allow_commands="lists")
    run("fbank", "--allow-commands", name, "o.ark")
    assert has_run() and len(table_of("o.ark")) == 1


@pytest.mark.parametrize("form", LISTS)
def test_commands_in_kaldis_lists_run_by_default_on_the_command_line_only(form):
    name = LISTS[form]()
    assert "allow_commands=True" in refused(featkit.extract_fbank, name, "o.ark")
    run("fbank", "--no-commands", name, "o.ark", status=1)
    run("fbank", "--no-commands", "--allow-commands", name, "o.ark", status=2)
    assert not has_run()
    run("fbank", name, "o.ark")
    assert has_run()


@pytest.mark.parametrize("form", LISTS | MANIFESTS)
def test_inspect_counts_commands_and_does_not_run_them(form):
    name = (LISTS | MANIFESTS)[form]()
    said = run("inspect", name, status=1).stdout.decode()
    assert "1 shell command was not run" in said and "No problems" not in said and not has_run()
    report = featkit.inspect(name, allow_commands=True)
    assert (report["utterances"], report["commands_not_run"], report["problems"]) == (1, 0, [])
    assert has_run()


def test_inspect_checks_all_that_needs_no_command():
    write("mixed.scp", f"a clips/spk1-utt1.wav\nb {AUDIO}\nc {AUDIO}\nd gone.wav\n")
    report = featkit.inspect("mixed.scp")
    assert (report["kind"], report["utterances"], report["commands_not_run"]) == ("audio", 1, 2)
    assert [x["key"] for x in report["problems"]] == ["d", ""]

    featkit.extract_data_dir(folder := make_data_dir(recordings=3))
    for name in ("feats.scp", "cmvn.scp"):
        first, *rest = (folder / name).read_text().splitlines(keepends=True)
        write(folder / name, "".join([f"{first.split()[0]} touch RAN |\n", *rest]))
    report = featkit.inspect(folder)
    assert (report["kind"], report["utterances"], report["commands_not_run"]) == ("features", 2, 2)
    assert len(report["problems"]) == 1
    assert "--allow-commands" in refused(featkit.inspect, folder, "a-000")
    assert "--allow-commands" in refused(featkit.inspect, folder, against=folder)
    assert not has_run()


def test_a_configs_commands_need_allow_commands():
    write("warps", "spk1-utt1 1\nspk1-utt2 1\nspk2-utt1 1\nspk2-utt2 1\n")
    write("a.conf", "--vtln-map=ark:touch RAN; cat warps |\n")
    write("b.conf", "--keys=touch RAN; cat warps |\n")
    for line in ("fbank --config=a.conf wav.scp o.ark", "convert --config=b.conf feats.ark o.ark"):
        assert "--allow-commands" in run(*line.split(), status=1).stderr and not has_run()
        run(*line.split(), "--allow-commands")
        assert has_run()


def test_an_scp_that_a_config_names_is_trusted_no_more_than_the_config():
    featkit.compute_cmvn("feats.ark", "stats")
    write("cmvn.scp", "".join(f"{key} touch RAN; cat stats |\n" for key in table_of("feats.ark")))
    write("a.conf", f"--then={(step := 'apply-cmvn scp:cmvn.scp')}\n")
    for command, source in (("fbank", "wav.scp"), ("convert", "feats.ark")):
        run(command, "--config=a.conf", source, "o.ark", status=1)
        assert not has_run()
        run(command, "--then", step, source, "o.ark")
        assert has_run()
    run("fbank", "--then", step, "--print-config", status=1)
    assert not has_run()


@pytest.mark.parametrize("line", ["--allow-commands", "--trust-pickle=true"])
def test_a_config_cannot_give_itself_the_right_to_run_code(line):
    write("a.conf", f"{line}\n")
    said = run("convert", "--config=a.conf", "feats.ark", "o.ark", status=1).stderr
    assert "a.conf:1: a config cannot set" in said
    run("fbank", "--config=a.conf", "wav.scp", "o.ark", status=1)


def test_a_file_that_a_pattern_finds_is_never_a_command():
    _shard_list()
    os.mkdir("more")
    shutil.copy("s.tar", "more/x; touch RAN |")
    write("shards", "s.tar\nmore/*\n")
    assert "is missing" in refused(featkit.extract_fbank, "shards", "o.ark")
    assert not has_run()
