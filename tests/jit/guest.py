"""Work that runs each family of kernels. It needs only NumPy and llvmlite beside featkit.

`python guest.py FILE`, in a folder with clip.wav and clip.flac, saves the results.
"""

import platform
import sys

import numpy as np

import featkit

STEPS = ["add-deltas", "apply-cmvn-sliding --center --norm-vars --cmn-window=31"]


def results():
    def job(audio, **options):
        featkit.extract_features(audio, "out.ark", device="cpu", **options)
        return dict(featkit.read("out.ark"))["clip"]

    kaldi = {"preset": "kaldi", "dither": 0}
    resampled = {"sample_frequency": 11025, "allow_downsample": True, "use_power": False}
    found = {
        "machine": platform.machine(),
        "default": job("clip.wav", num_mel_bins=80, **kaldi),
        "resampled": job("clip.wav", **kaldi, **resampled),
        "flac": featkit.load_audio("clip.flac")[0],
        "whisper": job("clip.flac", preset="whisper", pad_to=0),
        "mfcc": job("clip.wav", features="mfcc", dither=30),
        "pitch": job("clip.wav", features="pitch"),
    }
    for name, options in {"steps": {"then": STEPS}, "compressed": {"compress": True}}.items():
        featkit.convert("kaldi.ark", "out.ark", **options)
        found[name] = dict(featkit.read("out.ark"))["clip"]
    return found


if __name__ == "__main__":
    np.savez(sys.argv[1], **results())
