"""openai-whisper and faster-whisper, each from its own decoding of the file."""

import gc

import faster_whisper
import librosa
import torch
import whisper
from common import run_example, store, store_example
from faster_whisper.feature_extractor import FeatureExtractor
from transformers import WhisperFeatureExtractor


def by_openai(samples, bins):
    return whisper.log_mel_spectrogram(whisper.pad_or_trim(samples), bins).T


def by_faster(samples, bins):
    """It pads the features and not the audio. `transcribe` leaves out the last frame."""
    return FeatureExtractor(feature_size=bins)(samples).T[:-1]


def by_librosa(path):
    return librosa.load(path, sr=16000)[0]


gc.freeze()  # faster-whisper collects garbage after every file.
for variant, (compute, load, bins) in {
    "openai": (by_openai, whisper.load_audio, 80),
    "openai-librosa": (by_openai, by_librosa, 128),
    "faster": (by_faster, faster_whisper.decode_audio, 80),
    "faster-librosa": (by_faster, by_librosa, 128),
}.items():
    WhisperFeatureExtractor(feature_size=bins).save_pretrained(variant)
    store(variant, lambda path, compute=compute, load=load, bins=bins: compute(load(path), bins))

audio = {"n_mels": 80, "n_audio_ctx": 1500, "n_audio_state": 8, "n_audio_head": 1}
text = {"n_vocab": 8, "n_text_ctx": 8, "n_text_state": 8, "n_text_head": 1}
sizes = audio | text | {"n_audio_layer": 1, "n_text_layer": 1}
model = whisper.Whisper(whisper.ModelDimensions(**sizes))
torch.save({"dims": sizes, "model_state_dict": model.state_dict()}, "tiny.pt")
theirs = model.embed_audio(by_openai(whisper.load_audio("utt1.wav"), 80).T[None])
store_example(run_example("Whisper")["encoded"].detach(), theirs.detach())
