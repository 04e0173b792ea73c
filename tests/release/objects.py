"""One of every public object, for pickling.

In an empty folder, with the release's source on PYTHONPATH:

    python objects.py CLIPS objects.pkl
"""

import functools
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np

import featkit
from featkit import training

# Not features, whose last bits, and so a pack's checksums, depend on the processor.
MATRICES = {f"utt{i}": np.arange(12 * i, dtype="f4").reshape(-1, 3) for i in (1, 2)}
TABLES = ("m.ark", "m.scp", "m.npz", "m.pkl", "folder", "pack")


def write_files():
    """Those that the pickled tables and datasets name."""
    with featkit.write("m.ark", "m.scp") as out:
        for key, matrix in MATRICES.items():
            out[key] = matrix
    for output in ("m.npz", "m.pkl", "npy:folder"):
        featkit.convert("m.scp", output)
    Path("text").write_text("utt1 one\nutt2 one two\n")
    Path("labels").write_text("utt1 a\nutt2 b\n")
    Path("captions").write_text("utt2\t1\t3\tone\n")
    featkit.pack("m.scp", "pack", text="text", labels="labels")


def _summaries(clips):
    shutil.copytree(clips, "clips")
    paths = sorted(Path("clips").iterdir())
    Path("data").mkdir()
    Path("data/wav.scp").write_text("".join(f"{path.stem} {path}\n" for path in paths))
    Path("data/utt2spk").write_text("".join(f"{path.stem} {path.stem[:4]}\n" for path in paths))
    Path("segments").write_text("cut utt2 0 0.05\n")
    return {
        "fbank": featkit.extract_fbank("clips", "out.ark", device="cpu", jobs=1),
        "mfcc": featkit.extract_mfcc("clips", "out.ark", device="cpu", jobs=1),
        "directory": featkit.extract_data_dir("data", parts=2, device="cpu", jobs=1),
        "convert": featkit.convert("m.scp", "out.ark"),
        "slice": featkit.slice_features("m.scp", "segments", "out.ark", rule="ranges"),
        "cmvn": featkit.compute_cmvn("m.scp", "stats"),
        "pack": featkit.pack("m.scp", "other"),
    }


def _raised(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except featkit.FeatkitError as error:
        return error, str(error)
    raise AssertionError(f"{function} accepted {arguments}")


def _errors():
    Path("cut.ark").write_bytes(Path("m.ark").read_bytes()[:-5])
    Path("killed.scp").write_text("utt kill -KILL $$ |\n")
    return {
        "usage": _raised(featkit.extract_fbank, "clips", "out.ark", num_mel_bins=1),
        "absent": _raised(featkit.load, "absent.npy"),
        "damaged": _raised(list, featkit.read("cut.ark")),
        "killed": _raised(featkit.extract_fbank, "killed.scp", "out.ark", allow_commands=True),
    }


def make_objects(clips):
    write_files()
    augmentor = training.SpecAugment(freq_width=1, time_width=1)
    examples = [{"key": key, "feats": matrix} for key, matrix in MATRICES.items()]
    return {
        "tables": {name: featkit.open_table(name) for name in TABLES},
        "datasets": {
            "pack": training.FeatureDataset("pack"),
            "lists": training.FeatureDataset("m.scp", text="text", labels="labels"),
            "captions": training.FeatureDataset("folder", captions="captions", frame_rate=2),
            "augmented": training.FeatureDataset("pack", augmentor=augmentor),
        },
        "batch": training.PaddedBatch(examples),
        "sampler": training.BatchSampler(range(5), batch_size=2),
        "summaries": _summaries(clips),
        "errors": _errors(),
        "names": {
            (package.__name__, name): getattr(package, name)
            for package in (featkit, training)
            for name in package.__all__
        },
        "partial": functools.partial(featkit.extract_fbank, num_mel_bins=40),
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(make_objects(sys.argv[1]), protocol=4))
