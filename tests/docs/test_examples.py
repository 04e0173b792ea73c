"""The examples of the README, docs/ and --help, run on the committed clips.

Blocks marked `sh` or `python` are run. Those marked `console` or `py` need more: a GPU, say.
"""

import gzip
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.backends import need
from tests.support.corpora import cut_of, json_lines, shard_members, tar_bytes
from tests.support.data_dirs import make_data_dir
from tests.support.files import ROOT, bash, store, write
from tests.support.kaldi import kaldi_program

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)


@pytest.fixture(autouse=True)
def _what_the_examples_name(feats):
    make_data_dir()
    Path("conf").mkdir()
    texts = {
        "conf/fbank.conf": "--num-mel-bins=40",
        "conf/mfcc.conf": "--use-energy=false",
        "conf/mfcc_hires.conf": "--num-mel-bins=40\n--num-ceps=40",
        "conf/plp.conf": "--lpc-order=14",
        "conf/pitch.conf": "--sample-frequency=16000",
        "conf/vad.conf": "--vad-energy-threshold=5.5",
        "segments": "spk1-word spk1-utt1 0.2 1.2",
        "captions.tsv": "video\t1\t3\tsome words",
        "utt2spk": "\n".join(f"{key} {key[:4]}" for key in feats),
        "text": "\n".join(f"{key} SOME WORDS" for key in feats),
    }
    for name, text in texts.items():
        write(name, text + "\n")
    shutil.copy("clips/spk1-utt1.wav", "utt1.wav")
    write("cuts.jsonl.gz", gzip.compress(json_lines(map(cut_of, feats)).encode()))
    for number, key in enumerate(feats):
        write(f"shard-{number:03d}.tar", tar_bytes(shard_members([key])))
    for name in ("feats.npz", "ours.ark", "kaldi.ark"):
        store(name, feats)
    store("utt1.npy", {"utt1": feats["spk1-utt1"]})
    store("npy:videos", {"video": feats["spk1-utt1"]})
    featkit.extract_mfcc("wav.scp", "mfcc.ark", "mfcc.scp")
    featkit.compute_cmvn("feats.scp", "global_cmvn")
    featkit.compute_cmvn("feats.scp", "cmvn.ark", utt2spk="utt2spk")


def run_shell(script):
    result = bash(f"set -eo pipefail\n{script}")
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", sorted(x for x in PAGES.keys() - {"frameworks.md"} if BLOCK.search(PAGES[x]))
)
def test_the_blocks_of_each_page(page, feats):
    if ".parquet" in "".join(code for _, code in BLOCK.findall(PAGES[page])):
        need("pyarrow")
    if page == "hugging-face.md":
        need("datasets")
        import datasets

        from tests.support.hugging_face import dataset_of

        datasets.DatasetDict(train=dataset_of(feats)).save_to_disk("saved")
    names = {}
    for language, code in BLOCK.findall(PAGES[page]):
        if language == "sh":
            run_shell(code)
        else:
            need("torch")
            exec(code, names)


@pytest.mark.slow
def test_the_examples_of_the_frameworks():
    """In a process of their own, since Accelerate and Lightning change global settings."""
    # Lightning's torchmetrics imports the last two if it can.
    for name in ("lightning", "transformers", "librosa", "matplotlib"):
        need(name)
    write("examples.py", "\n".join(code for _, code in BLOCK.findall(PAGES["frameworks.md"])))
    offline = "HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 CUDA_VISIBLE_DEVICES="
    run_shell(f"{offline} {shlex.quote(sys.executable)} examples.py")
    assert all(any(Path(name).iterdir()) for name in ("checkpoints", "checkpoint", "output"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "section", PAGES["commands.md"].split("\n## featkit ")[1:], ids=lambda x: x[:4]
)
def test_the_examples_of_each_command(section):
    examples = "\n".join(re.findall("^    (featkit .*)", section, re.M))
    if "copy-feats" in examples:
        kaldi_program("copy-feats")
    if "--plot" in examples:
        need("matplotlib")
    if section.startswith("vad"):
        featkit.extract_data_dir("data/train", "mfcc")
    assert examples
    run_shell(examples)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["migrating.md", "kaldi.md"])
def test_the_new_command_lines_for_those_who_move_over(page):
    lines = re.findall(r"\| `(featkit [^`]*)`", PAGES[page])
    assert len(lines) > 10
    run_shell("\n".join(lines))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_old_and_new_python_give_the_same(voice):
    for name in ("torchaudio", "lhotse", "kaldiio"):
        need(name)
    import kaldiio
    import lhotse
    import torch
    from torchaudio.compliance import kaldi

    samples = voice / np.float32(32768)
    names = {"featkit": featkit, "kaldi": kaldi, "kaldiio": kaldiio, "lhotse": lhotse}
    names |= {"samples": samples, "waveform": torch.tensor(samples)[None]}
    pairs = re.findall(
        r"^\| `([^`]*)` \| `((?:dict\()?featkit\.[^`]*)` \|", PAGES["migrating.md"], re.M
    )
    assert len(pairs) == 10
    for lines in pairs:
        old, new = (eval(line, names) for line in lines)
        if isinstance(old, dict):
            assert list(old) == list(new)
            old, new = (np.concatenate(list(table.values())) for table in (old, new))
        assert old.shape == new.shape and abs(np.asarray(old) - np.asarray(new)).mean() < 3e-4, (
            lines
        )


def test_links_lead_to_pages_and_headings_that_exist():
    def anchors(text):
        headings = re.findall("^#+ (.*)", text, re.M)
        return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}

    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            assert (path := folder / (target or name)).exists(), (name, target)
            assert not anchor or anchor in anchors(path.read_text()), (name, target, anchor)
