"""Kaldi's features of one committed clip, for machines without Kaldi. Run this to renew them."""

from tests.support.files import CLIPS, ROOT
from tests.support.kaldi import kaldi

CLIP = CLIPS / "spk2-utt1.wav"
FOLDER = ROOT / "tests/data/kaldi"
CASES = {
    "default": {"num_mel_bins": 80},
    "energy": {"use_energy": True, "htk_compat": True, "snip_edges": False, "window_type": "sine"},
    "warped": {"vtln_warp": 0.9, "high_freq": -400, "round_to_power_of_two": False},
    "resampled": {"sample_frequency": 11025, "allow_downsample": True, "use_power": False},
}


def as_flags(options):
    return [f"--{name.replace('_', '-')}={str(value).lower()}" for name, value in options.items()]


if __name__ == "__main__":
    for name, options in CASES.items():
        table = f"scp:echo clip {CLIP} |", f"ark:{FOLDER / name}.ark"
        kaldi("compute-fbank-feats", "--dither=0", *as_flags(options), *table)
