"""One rank of test_frameworks.py: `python under_frameworks.py FRAMEWORK RANKS`.

It trains a tiny model in several ways, as each framework's users would, and writes what each run
saw to rankN.json. They share one process because importing a framework takes seconds.
"""

import json
import os
import sys
import zlib

import torch
from torch.utils.data import DataLoader

import featkit
from featkit.training import AudioDataset, BatchSampler, PaddedBatch, make_loader

FRAMEWORK, RANKS, RANK = sys.argv[1], int(sys.argv[2]), int(os.environ.get("RANK", 0))
EPOCHS = 3


def dataset(audio="train.scp", **options):
    return AudioDataset(audio, featkit.FrontEnd(num_mel_bins=8), labels="utt2spk", **options)


def training_set():
    return dataset(speed=(0.8, 1, 1.25), gain=(-9, 9))


def validation_set(**options):
    return dataset("valid.scp", label_ids={"a": 0, "b": 1}, **options)


def training_loader(workers=0):
    return make_loader(training_set(), max_frames=150, shuffle=True, num_workers=workers)


class Classifier(torch.nn.Module):
    """It notes the key and a checksum of the features of each record that it sees."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.output, self.epoch, self.steps, self.validated = torch.nn.Linear(8, 2), 0, [], []

    def forward(self, feats, lengths, labels, keys):
        sums = [zlib.crc32(x[:n].numpy().tobytes()) for x, n in zip(feats, lengths, strict=True)]
        if self.training:
            self.steps.append({"epoch": self.epoch, "keys": keys, "sums": sums})
        else:
            self.validated[-1] += keys
        logits = self.output(feats.sum(dim=1) / lengths[:, None] / 20)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels)}

    def seen(self):
        weights = self.output.weight.tolist()
        return {"steps": self.steps, "validated": self.validated, "weights": weights}


def inputs_of(batch):
    feats, lengths = batch["feats"]
    return {"feats": feats, "lengths": lengths, "labels": batch["label"], "keys": batch["key"]}


def collate(items):
    return inputs_of(PaddedBatch(items, tensors=True))


def stops(unbroken):
    """After so many steps: within the second epoch, and at its end."""
    each = len(unbroken["steps"]) // EPOCHS
    return each + 1, 2 * each


def refusal(function):
    try:
        function()
    except (AttributeError, KeyError, featkit.UsageError) as error:
        return " ".join([str(error), *getattr(error, "__notes__", [])])
    return "it was not refused"


def under_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Classifier()

        def training_step(self, batch):
            self.model.epoch = self.current_epoch
            return self.model(**inputs_of(batch))["loss"]

        def on_validation_start(self):
            self.model.validated.append([])

        def validation_step(self, batch):
            loss = self.model(**inputs_of(batch))["loss"]
            self.log("loss", loss, batch_size=len(batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def fit(train, valid=None, checkpoint=None, callbacks=(), **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=RANKS,
            max_epochs=EPOCHS,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=bool(callbacks),
            callbacks=list(callbacks),
            **options,
        )
        trainer.fit(task := Task(), train, valid, ckpt_path=checkpoint)
        return task.model.seen()

    def valid():
        return make_loader(validation_set(mode="valid", skip_bad=1), 1)

    def with_sampler(**ranks):
        sampler = BatchSampler(data := training_set(), max_frames=150, shuffle=True, **ranks)
        loader = DataLoader(data, batch_sampler=sampler, collate_fn=tensors, num_workers=1)
        return fit(loader, use_distributed_sampler=False)

    def tensors(items):
        return PaddedBatch(items, tensors=True)

    savers = [
        ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint("epochs", "{epoch}", save_top_k=-1),
        ModelCheckpoint(
            "validations", "{epoch}", every_n_epochs=2, save_top_k=-1, save_on_train_epoch_end=False
        ),
    ]
    # No process group exists yet when these first loaders are made.
    unbroken = fit(training_loader(workers=1), valid(), callbacks=savers)
    middle, end = stops(unbroken)
    checkpoints = [(middle, f"steps/step={middle}.ckpt"), (end, f"steps/step={end}.ckpt")]
    checkpoints += [(end, f"{folder}/epoch=1.ckpt") for folder in ("epochs", "validations")]
    left_in_train_mode = make_loader(validation_set(skip_bad=1), 2)
    return {
        "unbroken": unbroken,
        "resumed": [(n, fit(training_loader(), valid(), name)) for n, name in checkpoints],
        "limited": fit(training_loader(), left_in_train_mode, limit_train_batches=2),
        "DataLoader": fit(DataLoader(training_set(), 2, shuffle=True, collate_fn=tensors)),
        "BatchSampler": with_sampler(rank=RANK, world_size=RANKS),
        "refusals": [refusal(with_sampler)] if RANKS > 1 else [],
    }


def under_accelerate():
    from accelerate import Accelerator

    def prepared(loader):
        accelerator, model = Accelerator(cpu=True), Classifier()
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        wrapped, optimiser, loader = accelerator.prepare(model, optimiser, loader)

        def step(inputs, epoch):
            model.epoch = epoch
            optimiser.zero_grad()
            accelerator.backward(wrapped(**inputs)["loss"])
            optimiser.step()

        return accelerator, model, loader, step

    def with_make_loader(workers=0, checkpoint=None):
        accelerator, model, loader, step = prepared(training_loader(workers))
        accelerator.register_for_checkpointing(loader)
        valid = accelerator.prepare(make_loader(validation_set(mode="valid", skip_bad=1), 1))
        if checkpoint:
            accelerator.load_state(checkpoint)
        while loader.epoch < EPOCHS:
            model.train()
            for batch in loader:
                step(inputs_of(batch.to(accelerator.device)), loader.epoch)
                if not checkpoint:
                    accelerator.save_state(f"step-{len(model.steps)}")
            model.eval().validated.append([])
            for batch in valid:
                model(**inputs_of(batch))
        accelerator.wait_for_everyone()
        return model.seen()

    def with_data_loader(data, **options):
        _, model, loader, step = prepared(DataLoader(data, collate_fn=collate, **options))
        for epoch in range(EPOCHS):
            for inputs in loader:
                step(inputs, epoch)
        return model.seen()

    def with_sampler(**ranks):
        sampler = BatchSampler(data := training_set(), 3, shuffle=True, **ranks)
        return with_data_loader(data, batch_sampler=sampler)

    unbroken = with_make_loader(workers=1)
    lasting = {"num_workers": 1, "persistent_workers": True}
    skipping = refusal(lambda: Accelerator(cpu=True).skip_first_batches(training_loader(), 1))
    return {
        "unbroken": unbroken,
        "resumed": [(n, with_make_loader(checkpoint=f"step-{n}")) for n in stops(unbroken)],
        "DataLoader": with_data_loader(training_set(), batch_size=2, shuffle=True, **lasting),
        "BatchSampler": with_sampler(world_size=1),
        "refusals": [skipping, *([refusal(with_sampler)] if RANKS > 1 else [])],
    }


def under_transformers():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Noting(TrainerCallback):
        def on_epoch_begin(self, args, state, control, model, **_):
            model.epoch = int(state.epoch or 0)
            model.validated.append([])

    class OnBatches(Classifier):
        """It takes the fields as they are, so that PaddedBatch itself is the collator."""

        def forward(self, feats, label, key):
            return super().forward(*feats, label, key)

    def train(checkpoint=None, kind=Classifier, collator=collate, **options):
        usual = {
            "num_train_epochs": EPOCHS,
            "per_device_train_batch_size": 2,
            "per_device_eval_batch_size": 2,
            "learning_rate": 0.01,
            "eval_strategy": "epoch",
            "save_strategy": "no",
            "remove_unused_columns": False,
            "ddp_backend": "gloo" if RANKS > 1 else None,
        }
        quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
        trainer = Trainer(
            model := kind(),
            TrainingArguments("output", **usual | quiet | options),
            train_dataset=training_set(),
            eval_dataset=validation_set(mode="valid", limit=4),
            data_collator=collator,
            callbacks=[Noting()],
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.accelerator.wait_for_everyone()
        return model.seen()

    lasting = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    unbroken = train(save_strategy="steps", save_steps=1, **lasting)
    each = len(unbroken["steps"]) // EPOCHS
    resumes = [(each + 1, {}), (each + 1, lasting), (each, {}), (each, lasting)]
    return {
        "unbroken": unbroken,
        "resumed": [(n, train(f"output/checkpoint-{n}", **workers)) for n, workers in resumes],
        "PaddedBatch": train(kind=OnBatches, collator=PaddedBatch, remove_unused_columns=True),
        "refusals": [refusal(lambda: train(remove_unused_columns=True))],
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    runs = globals()[f"under_{FRAMEWORK}"]()
    with open(f"rank{RANK}.json", "w") as file:
        json.dump(runs, file)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
