"""A small speaker classifier that resumes in the middle of an epoch. run.sh makes its packs."""

import argparse
from pathlib import Path

import torch
from torch import nn

from featkit.training import FeatureDataset, SpecAugment, make_loader


class Classifier(nn.Module):
    """Two convolutions over time, and then each channel's mean over the frames that are real."""

    def __init__(self, bins, classes):
        super().__init__()
        self.frames = nn.Sequential(
            nn.Conv1d(bins, 64, 5, padding=2), nn.ReLU(), nn.Conv1d(64, 64, 1), nn.ReLU()
        )
        self.output = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, classes))

    def forward(self, feats):
        real = (torch.arange(feats.data.shape[1]) < feats.lengths[:, None])[:, None]
        # Log-mel values of speech lie around 14, give or take 4.
        hidden = self.frames((feats.data.transpose(1, 2) - 14) / 4 * real)
        return self.output((hidden * real).sum(dim=2) / feats.lengths[:, None])


def train(folder, dataset, epochs, workers):
    torch.manual_seed(0)
    model = Classifier(dataset[0]["feats"].shape[1], len(dataset.label_ids))
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    loader = make_loader(
        dataset, batch_size=min(8, len(dataset) // 2), shuffle=True, num_workers=workers
    )
    parts, checkpoint = (
        {"model": model, "optimiser": optimiser, "loader": loader},
        folder / "last.pt",
    )
    if checkpoint.exists():
        state = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["dropout"])
        print(f"resuming in epoch {loader.epoch}, after batch {loader.position}", flush=True)

    while loader.epoch < epochs:
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["feats"]), batch["label"])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            # After every batch, which is far more often than a real run needs.
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"dropout": torch.get_rng_state()}, folder / "last.tmp")
            (folder / "last.tmp").replace(checkpoint)
            print(
                f"epoch {loader.epoch} batch {loader.position} loss {loss.item():.3f}", flush=True
            )
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Sums then have one order, so that a resumed run matches to the bit.

    folder = arguments.folder
    dataset = FeatureDataset(folder / "train", augmentor=SpecAugment(freq_width=4, time_width=40))
    model = train(folder, dataset, arguments.epochs, arguments.workers)
    torch.save(model.state_dict(), folder / "model.pt")

    held_out = FeatureDataset(folder / "test", label_ids=dataset.label_ids, mode="test")
    with torch.no_grad():
        batches = make_loader(held_out, batch_size=8)
        right = sum(int((model(b["feats"]).argmax(dim=1) == b["label"]).sum()) for b in batches)
    print(f"held-out accuracy: {right} of {len(held_out)}")


if __name__ == "__main__":
    main()
