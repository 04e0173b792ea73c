"""Fine-tunes Whisper or a CTC model with transformers' Trainer, and resumes where it stopped."""

import argparse
from pathlib import Path

import torch
import transformers

from featkit.training import AudioDataset, TrainerCollator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", help="a saved Hugging Face dataset, or any other AUDIO with text")
parser.add_argument("folder", type=Path)
parser.add_argument("model")
parser.add_argument("--noise", help="any AUDIO; by default the dataset's own speech")
parser.add_argument("--language", default="en", help="for Whisper")
for name, default in {"--steps": 6, "--batch-size": 2, "--workers": 1, "--threads": 1}.items():
    parser.add_argument(name, type=int, default=default)


def main(given):
    torch.set_num_threads(given.threads)  # The order of sums depends on it, so resume with as many.
    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()

    processor = transformers.AutoProcessor.from_pretrained(given.model)
    if isinstance(processor, transformers.WhisperProcessor):
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(given.model)
        processor.tokenizer.set_prefix_tokens(language=given.language, task="transcribe")
        for_model = {"max_tokens": model.config.max_target_positions - 4}
    else:
        model = transformers.AutoModelForCTC.from_pretrained(given.model)
        for_model = {}

    collator = TrainerCollator(processor, model)
    if collator.front is None:  # The model takes samples.
        for_model = {"sample_rate": collator.sample_rate, "channel": "mix"}
    dataset = AudioDataset(
        given.dataset,  # This may also be what datasets.load_dataset returns.
        collator.front,
        tokenizer=processor.tokenizer,
        speed=(0.9, 1, 1.1),
        noise=given.noise or given.dataset,
        snr=(15, 30),
        max_duration=30,
        **for_model,
    )
    arguments = transformers.TrainingArguments(
        given.folder,
        max_steps=given.steps,
        per_device_train_batch_size=given.batch_size,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        dataloader_num_workers=given.workers,
        remove_unused_columns=False,  # Otherwise the collator gets neither the audio nor the text.
        logging_steps=1,
        save_steps=1,  # which is far more often than a real run needs
        save_total_limit=2,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, data_collator=collator)

    # Trainer writes this file last, so a checkpoint that was cut short lacks it.
    states = [x for x in given.folder.glob("checkpoint-*/trainer_state.json") if x.stat().st_size]
    step = max((int(x.parent.name.removeprefix("checkpoint-")) for x in states), default=0)
    if step:
        print(f"resuming after step {step}", flush=True)
    trainer.train(resume_from_checkpoint=given.folder / f"checkpoint-{step}" if step else None)
    model.save_pretrained(given.folder / "model")
    processor.save_pretrained(given.folder / "model")


if __name__ == "__main__":
    main(parser.parse_args())
