"""An output replaces only an empty file, or one of the kind that it writes."""

import gzip
import json
import os
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.files import CLIPS, ROOT, refused, run, snapshot, store, write
from tests.support.oracles import need

pytestmark = pytest.mark.usefixtures("feats")

WAV = CLIPS / "spk1-utt1.wav"


def _tar(name):
    with tarfile.open(name, "w") as shard:
        shard.add(WAV, "a.wav")


def _zip(name):
    with zipfile.ZipFile(name, "w") as document:
        document.writestr("word/document.xml", "<w/>")


def _audio_archive(name):
    write(name, b"a " + WAV.read_bytes())


def _index_of_audio(name):
    _audio_archive("audio.ark")
    write(name, "a audio.ark:2\n")


CUT = {"id": "a", "start": 0, "duration": 1, "channel": 0, "supervisions": [], "type": "MonoCut"}
# What users have lying about. None of it is anything that featkit writes.
FOREIGN = {
    "tsv": "path\tsentence\na.wav\thi there\nb.wav\tgood day\n",
    "csv": "path,sentence\na.wav,hi there\n",
    "csv with spaces": "path, sentence\na.wav, hi there\n",
    "csv with semicolons": "path;sentence\r\na.wav;hi there\r\n",
    "LJSpeech's metadata": "LJ001-0001|Printing, in the only sense|Printing\n",
    "NeMo's manifest": '{"audio_filepath": "a.wav", "text": "hi"}\n',
    "lhotse's cuts": gzip.compress(json.dumps(CUT).encode() + b"\n"),
    "wav.scp": "a clips/spk1-utt1.wav\nb b.flac\n",
    "wav.scp of commands": "a sph2pipe -f wav /corpus/a |\n",
    "wav.scp of offsets": _index_of_audio,
    "Kaldi's words.txt": "<eps> 0\nA 1\n",
    "alignments": lambda name: write(name, b"a \0B\4\2\0\0\0" + 2 * b"\4\7\0\0\0"),
    "config": "--num-mel-bins=40\n--dither=0\n",
    "notes": "monday meet me at 10:30\n\ntuesday at 9:15\n",
    "script": "#!/bin/sh\nset -e\n",
    "prose": (ROOT / "README.md").read_text().partition("\n")[2],
    "audio": WAV.read_bytes(),
    "audio archive": _audio_archive,
    "shard": _tar,
    "document": _zip,
    "pickled model": pickle.dumps(ValueError("x")),
}
# Each command and its output X. An extension is kept where it chooses the format.
OUTPUTS = {
    "archive": ("fbank wav.scp X", "x"),
    "text archive": ("fbank wav.scp ark,t:X", "x"),
    "index": ("fbank wav.scp o.ark X", "x"),
    "ranges": ("convert feats.ark X", "x.scp"),
    "npz": ("convert feats.ark X", "x.npz"),
    "npy": ("fbank clips/spk1-utt1.wav X", "x.npy"),
    "pickle": ("convert feats.ark X", "x.pkl"),
    "global statistics": ("cmvn feats.ark X", "x"),
    "WeNet's statistics": ("cmvn feats.ark X", "x.json"),
    "FunASR's statistics": ("cmvn feats.ark X", "x.mvn"),
    "ESPnet's statistics": ("cmvn feats.ark X", "x.npz"),
    "numbers": ("fbank --write-num-frames X wav.scp o.ark", "x"),
    "text": ("fbank --text text --write-text X wav.scp o.ark", "x"),
    "speakers": ("fbank --write-utt2spk X wav.scp o.ark", "x"),
    "segments": ("fbank --write-segments X wav.scp o.ark", "x"),
    "cuts": ("fbank --write-cuts X wav.scp o.ark", "x.jsonl.gz"),
    "rejects": ("fbank --min-duration 1.6 --rejects X wav.scp o.ark", "x"),
    "archive of a part": ("fbank --parts 2 wav.scp xJOB o.scp", "x2"),
    "index of parts": ("fbank --parts 2 wav.scp o.JOB.ark X", "x"),
}
# A transcript may be any words, and these are the lists that look like one.
MAY_REPLACE = {
    "archive": {"text archive", "archive of a part"},
    "text archive": {"archive", "archive of a part"},
    "archive of a part": {"archive", "text archive"},
    "index": {"ranges", "index of parts"},
    "ranges": {"index", "index of parts"},
    "index of parts": {"index", "ranges"},
    "npz": {"ESPnet's statistics"},
    "text": {"speakers", "numbers"},
}


def call(output):
    """In this process, since there are some hundreds of pairs."""
    line, name = OUTPUTS[output]
    command, *words = line.replace("X", name).split()
    flags = {}
    while words[0].startswith("--"):
        flag, value, *words = words
        flags[flag[2:].replace("-", "_")] = int(value) if flag == "--parts" else value
    function = {"fbank": featkit.extract_fbank, "cmvn": featkit.compute_cmvn}.get(command)
    return (function or featkit.convert)(*words, **flags, no_sync=True)


@pytest.fixture(autouse=True)
def _text(clips):
    write("text", "".join(f"{key} WELL, {key.upper()} IT IS\n" for key in clips))


@pytest.mark.parametrize("output", OUTPUTS)
def test_an_output_replaces_its_own_kind_and_an_empty_file(output):
    write(name := OUTPUTS[output][1], "")
    call(output)
    first = Path(name).read_bytes()
    call(output)
    assert first and Path(name).read_bytes() == first


@pytest.mark.parametrize("output", OUTPUTS)
def test_an_output_replaces_no_foreign_file(output):
    name = OUTPUTS[output][1]
    for contents in FOREIGN.values():
        contents(name) if callable(contents) else write(name, contents)
        assert f"{name} is there already and is not" in refused(call, output)


def test_an_output_replaces_no_output_of_another_kind():
    written = {}
    for output, (_, name) in OUTPUTS.items():
        call(output)
        written[output] = Path(name).read_bytes()
        os.remove(name)
    for output, (_, name) in OUTPUTS.items():
        for other in written.keys() - {output} - MAY_REPLACE.get(output, set()):
            write(name, written[other])
            assert "is not replaced" in refused(call, output), f"{output} over {other}"
        os.remove(name)


@pytest.mark.parametrize(
    "line",
    [
        "fbank dev.tsv test.tsv train.tsv",
        "cmvn clips/spk1-utt1.wav clips/spk1-utt2.wav",
        "cmvn feats.ark other.ark",
        "fbank wav.scp o.ark text",
        "mfcc --parts 2 --part 1 wav.scp o.JOB.ark text",
        "vad feats.ark text",
        "vad feats.scp other.ark",
        "vad --parts 1 feats.scp otherJOB.ark",
        "cmvn feats.scp ark:other.ark",
        "slice feats.ark segments text",
        "kaldi copy-feats ark:feats.ark ark:text",
        "kaldi feat-to-dim ark:feats.ark text",
        "kaldi wav-copy scp:wav.scp ark:feats.ark",
        "kaldi compute-cmvn-stats ark:feats.ark other.ark",
    ],
)
def test_misplaced_arguments_overwrite_no_input(line):
    for name in ("dev", "test", "train"):
        write(f"{name}.tsv", "path\tsentence\nclips/spk1-utt1.wav\thi\n")
    write("segments", "a spk1-utt1 0 1\n")
    featkit.extract_mfcc("wav.scp", "feats.ark", "feats.scp")
    for name in ("other.ark", "other1.ark"):
        shutil.copy("feats.ark", name)
    before = snapshot()
    assert "is not replaced" in run(*line.split(), status=1).stderr
    assert snapshot() == before


def test_torch_files_replace_only_each_other():
    need("torch")
    for _ in range(2):
        featkit.convert("feats.ark", "x.pt")
    import torch

    weights = torch.nn.Linear(2, 2).state_dict()
    for model in (weights, {"epoch": 3, "model": weights}):
        torch.save(model, "x.pt")
        assert "is not replaced" in refused(featkit.convert, "feats.ark", "x.pt")
    _zip("x.pt")
    assert "is not replaced" in refused(featkit.convert, "feats.ark", "x.pt")


@pytest.mark.parametrize("key", ["[a]", "{a}", "#1", "Smith,_John", "a.wav"])
@pytest.mark.parametrize("words", ["9:30", "meet at 10:30", "H I |", "1 2 3", "spk:1", ""])
def test_odd_keys_words_and_folders_do_not_stop_a_second_run(key, words):
    write("odd.scp", f"{key} clips/spk1-utt1.wav\n")
    write("words", f"{key} {words}\n")
    write("speakers", f"{key} spk:1\n")
    os.mkdir("my.flac feats")
    lists = {"text": "words", "write_text": "t", "utt2spk": "speakers", "write_utt2spk": "u"}
    for _ in range(2):
        featkit.extract_fbank("odd.scp", "my.flac feats/o.ark", "o.scp", **lists, no_sync=True)
    assert Path("t").read_text().strip() == f"{key} {words}".strip()


@pytest.mark.parametrize("flag", ["write_text", "write_utt2dur", "write_num_frames"])
@pytest.mark.parametrize("name", ["utt2spk", "spk2utt", "lexicon.txt"])
def test_kaldis_own_names_tell_the_kind_where_the_lines_do_not(name, flag):
    write(name, "1 2\n3 4\n")
    options = {flag: name} | ({"text": "text"} if flag == "write_text" else {})
    assert "is not replaced" in refused(featkit.extract_fbank, "wav.scp", "o.ark", **options)


def test_an_utt2spk_with_real_speakers_is_not_replaced_by_placeholders(clips):
    write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in clips))
    assert "--utt2spk" in refused(
        featkit.extract_fbank, "wav.scp", "o.ark", write_utt2spk="utt2spk"
    )


@pytest.mark.parametrize(
    "flag", [{"write_cuts": "x.parquet"}, {"write_utt2spk": "x.h5"}, {"write_utt2dur": "x.json"}]
)
def test_no_list_gets_the_name_of_another_format(flag):
    message = refused(featkit.extract_fbank, "wav.scp", "o.ark", **flag, error=featkit.UsageError)
    assert "would be a" in message


def test_integer_vectors_in_text_and_archives_of_audio_are_written_again():
    store("ali.ark", {"a": np.arange(5, dtype="i4"), "b": np.arange(3, dtype="i4")})
    for _ in range(2):
        run("convert", "ali.ark", "ark,t:ali.txt")
        run("kaldi", "wav-copy", "scp:wav.scp", "ark,scp:wav.ark,offsets.scp")
    assert Path("ali.txt").read_text() == "a 0 1 2 3 4 \nb 0 1 2 \n"


@pytest.mark.parametrize(
    "name", ["x.pq", "x.arrow", "x.H5", "x.safetensors", "x.json", "x.tar", "x.mat", "x.csv"]
)
def test_no_archive_gets_the_name_of_another_format(name):
    for function, *arguments in [
        (featkit.extract_fbank, "wav.scp", name),
        (featkit.convert, "feats.ark", "o.ark", name),
        (store, name, {"a": np.ones((2, 2), "f4")}),
    ]:
        message = refused(function, *arguments, error=featkit.UsageError)
        assert f"not a {Path(name).suffix.lower()} file" in message
    featkit.convert("feats.ark", f"ark:{name}")  # Then the user has said what it is.
    assert Path(name).read_bytes() == Path("feats.ark").read_bytes()


def test_global_statistics_may_have_kaldis_name_for_a_matrix_and_no_other_formats():
    featkit.compute_cmvn("feats.ark", "stats.mat")
    assert featkit.load("stats.mat").shape == (2, 81)
    for name in ("stats.h5", "new.wav"):
        assert name in refused(featkit.compute_cmvn, "feats.ark", name, error=featkit.UsageError)
