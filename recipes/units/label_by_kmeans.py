"""Cluster the stored hidden states, and label each frame with its cluster, or "unit"."""

import argparse
from pathlib import Path

import numpy as np

import featkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--units", type=int, default=50)
parser.add_argument("--utterances", type=int, default=200, help="to find the clusters from")
arguments = parser.parse_args()


def nearest(frames, centres):
    return ((centres**2).sum(axis=1) - 2 * frames @ centres.T).argmin(axis=1)


rng = np.random.default_rng(0)
table = featkit.open_table(arguments.folder / "hidden.scp")
keys = rng.permutation(list(table))[: arguments.utterances]
frames = np.concatenate([table[key] for key in keys.tolist()])
centres = rng.choice(frames, arguments.units, replace=False)
for _ in range(20):
    units = nearest(frames, centres)
    for unit in np.unique(units):
        centres[unit] = frames[units == unit].mean(axis=0)

# As text, each line is a key and its integers. The datasets take such a list as `labels`.
with featkit.write(f"ark,t:{arguments.folder / 'units'}") as out:
    for key, matrix in table.items():
        out[key] = nearest(matrix, centres).astype(np.int32)
