"""Objects that the first release and the last one pickled load in the working tree, and work."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit import _former, training
from featkit._errors import command_line_text
from tests.release import objects
from tests.release.objects import MATRICES, TABLES
from tests.support.files import CLIPS, ROOT, assert_same, clip_samples
from tests.support.kaldi import read_ark


@pytest.fixture(params=["committed", pytest.param("fresh", marks=pytest.mark.slow)])
def stored(request):
    if request.param == "committed":
        objects.write_files()
        return pickle.loads((ROOT / "tests/data/objects-dff7632.pkl").read_bytes())
    script = [sys.executable, "-P", objects.__file__, CLIPS, "objects.pkl"]
    subprocess.run(script, env=request.getfixturevalue("release").environment, check=True)
    return pickle.loads(Path("objects.pkl").read_bytes())


def test_tables_and_datasets_read_their_files(stored):
    for name in TABLES:
        assert_same(stored["tables"][name], MATRICES)
    datasets = stored["datasets"]
    assert {type(dataset) for dataset in datasets.values()} == {training.FeatureDataset}
    for item in (datasets["pack"][1], datasets["lists"][1]):
        assert (item["key"], item["text"], item["label"]) == ("utt2", "one two", 1)
        np.testing.assert_array_equal(item["feats"], MATRICES["utt2"])
    np.testing.assert_array_equal(datasets["captions"][0]["feats"], MATRICES["utt2"][2:6])
    assert datasets["augmented"][1]["feats"].shape == (8, 3)

    batch = stored["batch"]
    assert type(batch) is training.PaddedBatch and type(batch["feats"]) is training.PaddedData
    assert batch["feats"].data.shape == (2, 8, 3) and batch["feats"].lengths.tolist() == [4, 8]
    assert [list(indices) for indices in stored["sampler"]] == [[0, 1], [2, 3], [4]]


def test_summaries_and_errors_keep_their_contents(stored):
    summaries = stored["summaries"]
    frames = sum(1 + (len(clip_samples(path)) - 400) // 160 for path in CLIPS.iterdir())
    counts = {
        name: (x.utterances, x.frames, x.skipped, x.filtered) for name, x in summaries.items()
    }
    assert counts == {
        **dict.fromkeys(("fbank", "mfcc", "directory"), (4, frames, 0, 0)),
        **dict.fromkeys(("convert", "cmvn", "pack"), (2, 12, 0, 0)),
        "slice": (1, 5, 0, 0),
    }
    assert summaries["fbank"].preset == "featkit" and summaries["directory"].parts_made == 2
    assert summaries["slice"].frame_rate == 100
    for summary in summaries.values():  # It reads every field that the class has now.
        assert f"utterances={summary.utterances}" in repr(summary)

    for name, (error, text) in stored["errors"].items():
        assert isinstance(error, featkit.UsageError if name == "usage" else featkit.DataError)
        assert text in (command_line_text(error), str(error))  # The first had flags in Python too.


def test_references_are_the_public_functions_and_classes(stored):
    assert len(stored["names"]) >= 23
    for (package, name), value in stored["names"].items():
        assert value is getattr(importlib.import_module(package), name)
    stored["partial"](CLIPS, "partial.ark", device="cpu")
    assert [matrix.shape[1] for matrix in read_ark("partial.ark").values()] == [40] * 4


# Every module that a user's pickle from a release may name, with the names that it may take there.
PICKLED_NAMES = {
    "dff7632": {
        "_audio.base": "BadAudio",
        "_corpus.declare": "OptionError",
        "_errors": "EntryError JobError",
        "_features.api": "fbank mfcc",
        "_jobs.cmvn": "compute_cmvn",
        "_jobs.convert": "convert",
        "_jobs.directory": "DirectorySummary extract_data_dir",
        "_jobs.extract": "extract_fbank extract_mfcc",
        "_jobs.inspection": "inspect",
        "_jobs.packing": "pack",
        "_jobs.request": "Summary",
        "_jobs.slicing": "SliceSummary slice_features",
        "_jobs.table_job": "TableSummary",
        "_streams.commands": "CommandFailed",
        "_tables.api": "Table load open_table read write",
        "_tables.values": "Policy",
        "training._augment": "SpecAugment",
        "training._batches": "PaddedBatch PaddedData",
        "training._dataset": "FeatureDataset",
        "training._loader": "make_loader",
        "training._sampler": "BatchSampler",
    },
    "36994d7": {  # beyond those above
        "_commands.cmvn": "compute_cmvn",
        "_commands.convert": "convert",
        "_commands.data_dir": "extract_data_dir",
        "_commands.extract": "extract_fbank extract_features extract_mfcc",
        "_commands.inspection": "inspect",
        "_commands.pack": "pack",
        "_commands.pack.summaries": "AudioPackSummary PackSummary",
        "_commands.parts.summaries": "DirectorySummary PartsSummary TablePartsSummary",
        "_commands.slice": "SliceSummary slice_features",
        "_commands.vad": "compute_vad",
        "_errors": "Filtered",
        "_front_end.audio": "load_audio",
        "_inputs.corpus": "Unfit",
        "_inputs.reading": "Objection",
        "_options.declare": "OptionError",
        "_run.summaries": "Summary TableSummary",
        "training._audio": "AudioDataset",
    },
}


@pytest.mark.parametrize("release", PICKLED_NAMES)
def test_every_name_that_a_release_pickled_is_found(release):
    lost = []
    for module, names in PICKLED_NAMES[release].items():
        for name in names.split():
            try:
                pickle.loads(f"cfeatkit.{module}\n{name}\n.".encode())
            except (ImportError, AttributeError):
                lost.append(f"{module}.{name}")
    assert not lost, "Add their modules to featkit/_former.py, or keep the names where they were."


def test_no_former_module_hides_a_present_one():
    for module in _former._FORMER_MODULES:
        path = Path(featkit.__file__).parent / module.replace(".", "/")
        assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists()
