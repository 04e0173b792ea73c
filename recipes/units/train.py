"""Train a small model to predict the units of masked frames from the hidden states around them."""

import argparse
from pathlib import Path

import torch
from torch import nn

import featkit
from featkit.training import FeatureDataset, make_loader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

torch.manual_seed(0)
dataset = FeatureDataset(arguments.folder / "hidden.scp", labels=arguments.folder / "units")
labels = featkit.read(f"ark:{arguments.folder / 'units'}")
unit_count = 1 + max(int(sequence.max()) for _, sequence in labels)
loader = make_loader(dataset, max_frames=3000, shuffle=True)
model = nn.Sequential(
    nn.Conv1d(dataset[0]["feats"].shape[1], 128, 5, padding=2),
    nn.ReLU(),
    nn.Conv1d(128, unit_count, 1),
)
optimiser = torch.optim.Adam(model.parameters(), 1e-3)

for epoch in range(1, arguments.epochs + 1):
    right = total = 0
    for batch in loader:
        states, lengths = batch["feats"]
        is_real = torch.arange(states.shape[1]) < lengths[:, None]
        is_masked = is_real & (torch.rand(is_real.shape) < 0.2)
        scores = model(states.masked_fill(is_masked[..., None], 0).transpose(1, 2)).transpose(1, 2)
        scores, units = scores[is_masked], batch["label"].data[is_masked]
        loss = nn.functional.cross_entropy(scores, units)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        right += int((scores.argmax(dim=1) == units).sum())
        total += len(units)
    print(f"epoch {epoch}: {right / total:.1%} of the masked frames got their unit", flush=True)
torch.save(model.state_dict(), arguments.folder / "model.pt")
