"""Presets: named front ends, each of which is only a set of option values.

A preset lists what differs from the defaults of the option classes. Beside the options of the
features it may set two of the input: `channel` and `segment_rounding`. No other code asks which
preset it is running, so a printed config gives the same features as the preset's name.
"""

from collections.abc import Mapping

from featkit._frontend.kinds import FEATURE_KINDS, FeatureOptions
from featkit._options.declare import OptionError, unknown_option_error

OptionValues = dict[str, object]  # by the options' names, and not yet checked

# The defaults of toolkits, which apply to any kind of features.

# Kaldi's pitch tracker rounds the frame shift down to whole samples at its own low rate, so its
# frames can drift from those of the features. `exact_pitch_frames` raises that rate until it fits.
_FEATKIT: OptionValues = {"exact_pitch_frames": True}
_TOOLKIT_PRESETS: dict[str, OptionValues] = {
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

# The front ends of models, which are all filterbanks.
#
# `framing` says how far the audio is extended at each end, and `edges` with what: by default its
# reflection, as in torch.stft, or else "zeros". The framing "center" adds n_fft / 2 samples. "same"
# adds (n_fft - hop_length) / 2, which gives one frame for each hop, as in a "same" convolution.

# A model takes any audio. By default it is mixed down and resampled as by `librosa.load`.
_ANY_AUDIO: OptionValues = {
    **_FEATKIT,
    "sample_frequency": 16000,
    "allow_downsample": True,
    "allow_upsample": True,
    "resampler": "soxr",
    "channel": "mix",
}
# torchaudio's Resample has the same filter as Kaldi's resampler.
LOADED_BY_TORCHAUDIO = _ANY_AUDIO | {"resampler": "kaldi"}
# A mel spectrogram as torch.stft and librosa's filters give it, with none of Kaldi's processing.
_STFT = _ANY_AUDIO | {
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


def _stft_sizes(n_fft: int, hop_length: int) -> OptionValues:
    return {"n_fft": n_fft, "win_length": n_fft, "hop_length": hop_length}


_VOCODER = _STFT | _stft_sizes(1024, 256) | {"use_power": False}

MODEL_PRESETS: dict[str, OptionValues] = {
    "whisper": {
        **_STFT,
        **_stft_sizes(400, 160),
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
    "espnet": _STFT | _stft_sizes(512, 128) | {"channel": 0},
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
        **_stft_sizes(2048, 512),
        "edges": "zeros",
        "num_mel_bins": 128,
        "log_base": "dB",
        "dynamic_range": 80.0,
    },
    "ast": {
        **_ANY_AUDIO,
        "sample_scale": 1.0,
        "window_type": "hanning",
        "num_mel_bins": 128,
        "allow_empty_filters": True,
        "pad_to": 10.24,
        "pad_with": "zeros",
        "value_shift": 4.2677393,  # from the mean and deviation of AudioSet
        "value_scale": 1 / (2 * 4.5689974),
    },
    "w2v-bert": {
        **_ANY_AUDIO,
        "subtract_mean": True,
        "unit_variance": "sample",
        "variance_offset": 1e-7,
        "stack_frames": 2,
        "stack_shift": 2,
        "stack_edges": "fill",
    },
    "speech2text": _ANY_AUDIO | {"subtract_mean": True, "unit_variance": "population"},
    "wespeaker": LOADED_BY_TORCHAUDIO
    | {"channel": 0, "window_type": "hamming", "subtract_mean": True},
    "funasr": LOADED_BY_TORCHAUDIO
    | {"window_type": "hamming", "stack_frames": 7, "stack_shift": 6},
}
PRESETS = _TOOLKIT_PRESETS | MODEL_PRESETS

# Each of these options of Kaldi's is ignored while the option beside it is set.
_OVERRULED_BY = {
    "frame_length": "win_length",
    "frame_shift": "hop_length",
    "round_to_power_of_two": "n_fft",
    "snip_edges": "framing",
}


def preset_values(kind: str, preset: str) -> OptionValues:
    """Look up a preset for this kind of features. The caller must not change the result."""
    if preset not in PRESETS:
        hint = f"Use one of {', '.join(PRESETS)}. For a model's folder, use --model or from_model."
        raise OptionError(f"there is no preset '{preset}'", hint)
    if preset in MODEL_PRESETS and kind != "fbank":
        raise OptionError(f"the preset {preset} has no {kind}", "It is a preset of fbank.")
    return PRESETS[preset]


def overlay(*layers: Mapping[str, object]) -> OptionValues:
    """Merge sets of values, so that each beats those before it.

    That also holds where two options say the same thing. A `frame_shift` drops an earlier
    `hop_length`, for example, which would otherwise overrule it.
    """
    values: OptionValues = {}
    for layer in layers:
        # A window that filled its FFT also fills a new one, as in torch and librosa.
        if "n_fft" in layer and "n_fft" in values and values.get("win_length") == values["n_fft"]:
            values["win_length"] = layer["n_fft"]
        for name in layer.keys() & _OVERRULED_BY:
            values.pop(_OVERRULED_BY[name], None)
        values |= layer
    return values


def feature_options(kind: str, preset: str, values: Mapping[str, object]) -> FeatureOptions:
    """The options of a preset with `values` on top, for callers that read no files."""
    base_values = preset_values(kind, preset)
    known = FEATURE_KINDS[kind].fields()
    if unknown := values.keys() - known:
        raise unknown_option_error(unknown.pop(), known)
    return FEATURE_KINDS[kind].from_matching(overlay(base_values, values))
