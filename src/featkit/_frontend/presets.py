"""Named front ends, and how other options are laid over them."""

from collections.abc import Mapping

from featkit._frontend.kinds import FEATURE_KINDS, FeatureOptions
from featkit._options.declare import OptionError, unknown_option_error

OptionValues = dict[str, object]

_FEATKIT: OptionValues = {"exact_pitch_frames": True}
_TOOLKITS: dict[str, OptionValues] = {
    "featkit": _FEATKIT,
    "kaldi": {"num_mel_bins": 23, "dither": 1.0, "sample_frequency": 16000},
    "wenet": _FEATKIT | {"segment_rounding": "truncate"},
    "lhotse": {
        **_FEATKIT,
        "sample_frequency": 16000,
        "sample_scale": 1.0,
        "snip_edges": False,
        "high_freq": -400.0,
        "energy_floor": 1e-10,
        "use_energy": False,
    },
}

# A model takes any audio: by default, as librosa would load it.
MODEL: OptionValues = {
    **_FEATKIT,
    "sample_frequency": 16000,
    "allow_downsample": True,
    "allow_upsample": True,
    "resampler": "soxr",
    "channel": "mix",
}
# torchaudio's Resample has the filter of Kaldi's resampler.
BY_TORCHAUDIO = MODEL | {"resampler": "kaldi"}
_STFT = MODEL | {
    "sample_scale": 1.0,
    "remove_dc_offset": False,
    "preemphasis_coefficient": 0.0,
    "window_type": "hanning",
    "periodic_window": True,
    "framing": "center",
    "low_freq": 0.0,
    "mel_scale": "slaney",
    "mel_norm": "slaney",
    "log_floor": 1e-10,
}


def _sizes(fft: int, hop: int) -> OptionValues:
    return {"n_fft": fft, "win_length": fft, "hop_length": hop}


_VOCODER = _STFT | _sizes(1024, 256) | {"use_power": False}

MODEL_PRESETS: dict[str, OptionValues] = {
    "whisper": {
        **_STFT,
        **_sizes(400, 160),
        "drop_last_frame": True,
        "high_freq": 8000.0,
        "log_base": "10",
        "pad_to": 30.0,
        "dynamic_range": 8.0,
        "value_shift": 4.0,
        "value_scale": 0.25,
    },
    "parakeet": {
        **_STFT,
        "preemphasis_coefficient": 0.97,
        "preemphasis_scope": "signal",
        "periodic_window": False,
        "edges": "zeros",
        "drop_last_frame": True,
        "log_offset": 2.0**-24,
        "log_floor": 0.0,
        "subtract_mean": True,
        "unit_variance": "sample",
        "deviation_offset": 1e-5,
    },
    "espnet": _STFT | _sizes(512, 128) | {"channel": 0},
    "hifigan": {
        **_VOCODER,
        "sample_frequency": 22050,
        "framing": "same",
        "high_freq": 8000.0,
        "power_offset": 1e-9,
        "log_floor": 1e-5,
    },
    "vocos": {
        **_VOCODER,
        "sample_frequency": 24000,
        "num_mel_bins": 100,
        "mel_scale": "htk",
        "mel_norm": "none",
        "log_floor": 1e-7,
    },
    "librosa": {
        **_STFT,
        "sample_frequency": 22050,
        **_sizes(2048, 512),
        "edges": "zeros",
        "num_mel_bins": 128,
        "log_base": "dB",
        "dynamic_range": 80.0,
    },
    "ast": {
        **MODEL,
        "sample_scale": 1.0,
        "window_type": "hanning",
        "num_mel_bins": 128,
        "allow_empty_filters": True,
        "pad_to": 10.24,
        "pad_with": "zeros",
        "value_shift": 4.2677393,
        "value_scale": 1 / (2 * 4.5689974),
    },
    "w2v-bert": {
        **MODEL,
        "subtract_mean": True,
        "unit_variance": "sample",
        "variance_offset": 1e-7,
        "stack_frames": 2,
        "stack_shift": 2,
        "stack_edges": "fill",
    },
    "speech2text": MODEL | {"subtract_mean": True, "unit_variance": "population"},
    "wespeaker": BY_TORCHAUDIO | {"channel": 0, "window_type": "hamming", "subtract_mean": True},
    "funasr": BY_TORCHAUDIO | {"window_type": "hamming", "stack_frames": 7, "stack_shift": 6},
}
PRESETS = _TOOLKITS | MODEL_PRESETS

# Each of Kaldi's options, and the one that takes its place when that is set.
_DISPLACED_BY = {
    "frame_length": "win_length",
    "frame_shift": "hop_length",
    "round_to_power_of_two": "n_fft",
    "snip_edges": "framing",
}


def preset_values(kind: str, name: str) -> OptionValues:
    """They include options of the input."""
    if name not in PRESETS:
        hint = f"Use one of {', '.join(PRESETS)}. For a model's folder, use --model or from_model."
        raise OptionError(f"there is no preset '{name}'", hint)
    if name in MODEL_PRESETS and kind != "fbank":
        raise OptionError(f"the preset {name} has no {kind}", "It is a preset of fbank.")
    return PRESETS[name]


def overlay(*layers: Mapping[str, object]) -> OptionValues:
    """Later ones win, also where they say the same thing under another name."""
    values: OptionValues = {}
    for layer in layers:
        # A window that filled its FFT fills the new one, as in torch and librosa.
        if "n_fft" in layer and values.get("win_length", -1) == values.get("n_fft"):
            values["win_length"] = layer["n_fft"]
        for name in layer.keys() & _DISPLACED_BY:
            values.pop(_DISPLACED_BY[name], None)
        values |= layer
    return values


def feature_options(kind: str, preset: str, values: Mapping[str, object]) -> FeatureOptions:
    """The preset, with `values` on top."""
    base, known = preset_values(kind, preset), FEATURE_KINDS[kind].fields()
    for name in values.keys() - known:
        raise unknown_option_error(name, known)
    return FEATURE_KINDS[kind].picked(overlay(base, values))
