"""Fine-tunes Whisper from a manifest of audio, and resumes in the middle of an epoch."""

import argparse
from pathlib import Path

import torch
import transformers

import featkit
from featkit.training import AudioDataset, make_loader


def loss_of(model, batch):
    targets = batch["word_ids_next"]
    is_padding = torch.arange(targets.data.shape[1]) >= targets.lengths[:, None]
    return model(
        input_features=batch["feats"].data.transpose(1, 2),
        decoder_input_ids=batch["word_ids"].data,
        labels=targets.data.masked_fill(is_padding, -100),
    ).loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("folder", type=Path)
    parser.add_argument("model")
    parser.add_argument("--noise", help="any AUDIO; by default the manifest's own speech")
    parser.add_argument("--language", default="en")
    for name, default in {"--steps": 6, "--batch-size": 2, "--workers": 1, "--threads": 1}.items():
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)  # The order of sums depends on it, so resume with as many.
    torch.manual_seed(0)

    transformers.logging.set_verbosity_error()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(given.model).train()
    dataset = AudioDataset(
        given.manifest,
        featkit.FrontEnd("whisper", num_mel_bins=model.config.num_mel_bins),
        tokenizer=transformers.AutoTokenizer.from_pretrained(
            given.model, language=given.language, task="transcribe"
        ),
        speed=(0.9, 1, 1.1),
        noise=given.noise or given.manifest,
        snr=(15, 30),
        max_duration=30,
        max_tokens=model.config.max_target_positions - 4,
    )
    loader = make_loader(dataset, given.batch_size, shuffle=True, num_workers=given.workers)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5)

    parts, step = {"model": model, "optimiser": optimiser, "loader": loader}, 0
    checkpoint = given.folder / "last.pt"
    given.folder.mkdir(parents=True, exist_ok=True)
    if checkpoint.exists():
        state = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["dropout"])
        step = state["step"]
        print(f"resuming after step {step}", flush=True)

    while step < given.steps:
        for batch in loader:
            optimiser.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimiser.step()
            step += 1
            # After every step, which is far more often than a real run needs.
            state = {name: part.state_dict() for name, part in parts.items()}
            state |= {"step": step, "dropout": torch.get_rng_state()}
            torch.save(state, given.folder / "last.tmp")
            (given.folder / "last.tmp").replace(checkpoint)
            print(f"step {step} epoch {loader.epoch} loss {loss.item():.3f}", flush=True)
            if step == given.steps:
                break
    model.save_pretrained(given.folder / "model")


if __name__ == "__main__":
    main()
