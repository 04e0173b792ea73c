import json
from pathlib import Path

import pytest

import featkit
from featkit.training import FeatureDataset
from tests.support.corpora import json_lines, shard_members, tar_bytes
from tests.support.data_dirs import make_data_dir
from tests.support.files import refused, run, write


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def manifest(clips):
    lines = [{"key": x, "wav": f"clips/{x}.wav", "txt": f"said {x}", "spk": x[:4]} for x in clips]
    return write("data.list", json_lines(lines))


@pytest.mark.parametrize("shuffle", ["true", "false"])
def test_packing_audio_gives_the_bytes_of_extracting_and_then_packing(manifest, shuffle):
    front, packing = (
        ["--preset=parakeet", "--frame-shift=20", "--speed=0.9,1"],
        [f"--shuffle={shuffle}", "--shard-size=50k", "--dtype=float16"],
    )
    run("fbank", *front, "--write-text=text", "--write-utt2spk=utt2spk", manifest, "x.ark")
    write("x.conf", run("fbank", *front[:2], "--print-config").stdout)
    run(
        "pack",
        "--preset=parakeet",
        "--config=x.conf",
        *packing,
        "--text=text",
        "--labels=utt2spk",
        "x.ark",
        "two",
    )
    summary = run("pack", *front, *packing, manifest, "one").stderr
    assert "8 utterances" in summary and "preset parakeet" in summary
    assert files("one") == files("two") and len(files("one")) > 4


def test_a_data_directory_without_features_and_a_piped_shard(clips):
    featkit.pack(data := make_data_dir(segments=2), "one", features="mfcc")
    featkit.extract_data_dir(data, "mfcc")
    featkit.pack(data, "two")
    assert files("one")["shard-000000.tar"] == files("two")["shard-000000.tar"]
    run("pack", "--features=fbank", "-", "piped", input=tar_bytes(shard_members(clips)))
    assert b"words" in files("piped")["vocab.txt"]


def test_all_records_have_a_text_or_none_has(clips):
    members = shard_members(clips)
    del members["spk2-utt1.txt"]
    message = refused(featkit.pack, write("x.tar", tar_bytes(members)), "pack")
    assert "spk1-utt1 has a text, but spk2-utt1 has none" in message


@pytest.mark.parametrize(
    ("role", "column", "field"), [("text", "txt", "text"), ("speaker", "spk", "label")]
)
def test_both_hints_work_for_a_corpus_with_some_text_or_speakers_missing(
    manifest, role, column, field
):
    lines = [json.loads(line) for line in Path(manifest).read_text().splitlines()]
    lines[1][column] = None
    write(manifest, json_lines(lines))
    assert f"--{role}-column none" in run("pack", manifest, "pack", status=1).stderr
    run("pack", f"--{role}-column=none", manifest, "without")
    run("pack", f"--{role}-column={column}", "--skip-bad=1", manifest, "fewer")
    without, fewer = (FeatureDataset(name) for name in ("without", "fewer"))
    assert (len(without), len(fewer)) == (4, 3)
    assert field not in without[0] and field in fewer[0]


def test_options_for_audio_are_refused_for_features_and_the_reverse(feats):
    for source, options, cause in [
        ("feats.scp", {"speed": 0.9}, "holds features"),
        ("wav.scp", {"frame_rate": 100}, "is audio"),
    ]:
        assert cause in refused(featkit.pack, source, "pack", error=featkit.UsageError, **options)
