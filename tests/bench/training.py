"""The benchmarks of `pack` and the loader. Each yields rows of the table."""

import shutil
import subprocess
import sys
import textwrap

import kaldiio
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import featkit
from featkit.training import BatchSampler, FeatureDataset, make_loader
from tests.bench.measure import (
    FEATKIT,
    Contestant,
    Row,
    at_most,
    faster,
    interleaved,
    medians,
    race,
)

WORKERS = 2


class OverKaldiio:
    def __init__(self, scp):
        self.table = kaldiio.load_scp(str(scp))
        self.keys = list(self.table)

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        return torch.from_numpy(self.table[self.keys[index]])


def _padded(matrices):
    return pad_sequence(matrices, batch_first=True), torch.tensor([len(x) for x in matrices])


class OverLhotse:
    def __getitem__(self, cuts):
        from lhotse.dataset import PrecomputedFeatures

        return PrecomputedFeatures()(cuts)


def _lhotse_loader(scp, folder):
    from lhotse import CutSet, Features, MonoCut, NumpyFilesWriter
    from lhotse.dataset import SimpleCutSampler

    writer, cuts = NumpyFilesWriter(folder), []
    for key, matrix in featkit.read(scp):
        seconds, place = (
            len(matrix) / 100,
            (writer.name, writer.storage_path, writer.write(key, matrix)),
        )
        features = Features("fbank", *matrix.shape, 0.01, 16000, 0, seconds, *place)
        cuts.append(MonoCut(key, 0, seconds, 0, features=features))
    sampler = SimpleCutSampler(CutSet.from_cuts(cuts), max_cuts=32, shuffle=True)
    return DataLoader(OverLhotse(), batch_size=None, sampler=sampler, num_workers=WORKERS)


def loading(corpora):
    folder, hours = corpora.folder / "training", f"{10 * corpora.scale:g} h"
    folder.mkdir()
    ark, scp = folder / "feats.ark", folder / "feats.scp"
    frames = featkit.extract_fbank(corpora.files(10, "wav"), ark, scp, device="cpu").frames

    ours = Contestant(corpora.folder / "featkit", [FEATKIT, "pack", scp, "pack"])
    copying = Contestant(corpora.folder / "cp", ["cp", ark, "copy"])
    with race(5, ours, copying):
        shutil.move(ours.folder / "pack", folder / "pack")
    yield at_most(f"`pack`, {hours}", "`cp` of the archive", ours.seconds, copying.seconds, 2)

    dataset, table = FeatureDataset(folder / "pack"), OverKaldiio(scp)
    assert all((dataset[i]["feats"] == table[i].numpy()).all() for i in range(0, len(table), 97))

    def epoch_of(loader, pick=lambda batch: batch):
        def run():
            total = 0
            for data, lengths in map(pick, loader):
                data[:, ::8, 0].sum()  # Touches every page, as a training step would.
                total += int(lengths.sum())
            assert total == frames

        return run

    options = {"batch_size": 32, "shuffle": True, "num_workers": WORKERS}
    epochs = [
        epoch_of(make_loader(dataset, **options), lambda batch: batch["feats"]),
        epoch_of(DataLoader(table, collate_fn=_padded, **options)),
        epoch_of(_lhotse_loader(scp, folder / "lhotse")),
    ]
    seconds = interleaved(epochs, 5, 1)
    work = f"an epoch of {hours} in shuffled batches of 32, {WORKERS} workers"
    yield faster(work, "a DataLoader over kaldiio", seconds[0], seconds[1], 1.5)
    yield faster("the same", "lhotse on NumPy files", seconds[0], seconds[2], 3)

    batches = BatchSampler(dataset, max_frames=int(32 * dataset.frames.mean()), shuffle=True)
    padding = 1 - frames / sum(len(rows) * dataset.frames[rows].max() for rows in batches)
    yield Row("padding, with bucketing", "", f"{padding:.1%}", "", "", "< 5%", padding < 0.05)
    shutil.rmtree(folder)


# Both import torch before the clock starts, as a training script has. A worker reports the memory
# that is its own, after it has read its share of a tenth of the records.
_PRELUDE = (
    "import time, torch, kaldiio\nfrom featkit.training import *\nstarted = time.perf_counter()\n"
)
_FIRST_BATCH = """
    next(iter(make_loader(FeatureDataset("pack"), 32, shuffle=True, num_workers=2)))
    print(time.perf_counter() - started)
"""
_LOAD_SCP = """
    table = kaldiio.load_scp("feats.scp")
    print(time.perf_counter() - started)
"""
_GROWTH = """
    def own_megabytes(examples):
        lines = open("/proc/self/smaps_rollup")
        return next(int(line.split()[1]) for line in lines if "Private_Dirty" in line) / 1e3
    data = FeatureDataset("pack")
    loader = make_loader(data, 500, shuffle=True, num_workers=2, collate_fn=own_megabytes)
    sizes = [size for size, _ in zip(loader, range(len(loader) // 10 + 2))]
    print(max(sizes) - min(sizes[:2]))
"""


def million(corpora):
    folder, count = corpora.folder / "million", int(1e6 * corpora.scale)
    folder.mkdir()
    with featkit.write(folder / "one.ark") as out:
        out["k"] = np.ones((3, 80), "f4")
    line = "speaker{:04d}-utterance{:07d} {}:2\n"
    (folder / "feats.scp").write_text(
        "".join(line.format(i // 500, i, folder / "one.ark") for i in range(count))
    )
    featkit.pack(folder / "feats.scp", folder / "pack", jobs=1)

    def measure(script):
        command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script)]
        return float(subprocess.check_output(command, cwd=folder))

    ours, theirs = medians([lambda: measure(_FIRST_BATCH), lambda: measure(_LOAD_SCP)], 3)
    yield at_most(f"the first batch of {count:,} records", "kaldiio's `load_scp`", ours, theirs, 3)
    growth, index = measure(_GROWTH), (folder / "pack/manifest.records").stat().st_size / 1e6
    sizes = f"{growth:.0f} MB", f"{index:.0f} MB", ""
    yield Row(
        "a worker's growth over a tenth of them",
        "the index",
        *sizes,
        "no copy",
        growth < index / 10,
    )
    shutil.rmtree(folder)


BENCHMARKS = [loading, million]
