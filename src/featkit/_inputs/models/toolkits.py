"""The front-end parts of NeMo's, ESPnet's, WeNet's and FunASR's YAML, with their own defaults."""

import re

from featkit._errors import DataError
from featkit._features.presets import MODEL, MODELS, PRESETS
from featkit._inputs.models.section import BY_FLAGS, Model, Section

FUNASR_STATISTICS = "am.mvn"  # It loads a file of this name beside the config, if there is one.

_TORCH_WINDOWS = {"hann": "hanning", "hamming": "hamming", "blackman": "blackman"}
_KALDI_WINDOWS = {name: name for name in ("povey", "hamming", "hanning", "rectangular", "blackman")}
_LOG_MEL = "log_mel_spectrogram"
# What WeNet does to a training set, or with its text.
_WENET_TRAINING = [
    f"{name}{ending}"
    for name in (
        *("filter", "speed_perturb", "spec_aug", "spec_sub", "spec_trim", "shuffle", "sort"),
        *("list_shuffle", "batch", "speaker", "language", "cycle", "split_num"),
    )
    for ending in ("", "_conf")
]
_NEMO_CLASS = "AudioToMelSpectrogramPreprocessor"


def from_nemo(config: Section) -> Model:
    if str(target := config.take("_target_")).rpartition(".")[2] != _NEMO_CLASS:
        raise config.refusal("_target_", target, f"featkit knows only {_NEMO_CLASS}")
    config.only(frame_splicing=1, exact_pad=False, use_torchaudio=False)
    config.only(stft_conv=False, stft_exact_pad=False)
    rate = config.number("sample_rate", 16000)

    def samples(name: str, seconds: float) -> float:
        count = config.number(f"n_{name}", 0, if_null=0)
        return count or int(config.number(name, seconds, if_null=0) * rate)

    guard = config.number("log_zero_guard_value", 2.0**-24)
    adds = config.choice("log_zero_guard_type", "add", {"add": True, "clamp": False})
    by_bin = {"per_feature": True} | dict.fromkeys(("NA", "none", None, False), False)
    normalises = config.choice("normalize", "per_feature", by_bin)
    values = MODELS["parakeet"] | {
        "sample_frequency": rate,
        "win_length": samples("window_size", 0.02),
        "hop_length": samples("window_stride", 0.01),
        "n_fft": config.number("n_fft", 0, if_null=0),
        "window_type": config.choice("window", "hann", _TORCH_WINDOWS),
        "preemphasis_coefficient": config.number("preemph", 0.97, if_null=0),
        "num_mel_bins": config.number("features", 64),
        "low_freq": config.number("lowfreq", 0),
        "high_freq": config.number("highfreq", 0, if_null=0),
        "mel_norm": config.choice("mel_norm", "slaney", {"slaney": "slaney", None: "none"}),
        "use_power": config.choice("mag_power", 2, {2: True, 1: False}),
        "use_log_fbank": config.switch("log", True),
        "log_offset": guard if adds else 0,
        "log_floor": 0 if adds else guard,
        "subtract_mean": normalises,
        "unit_variance": "sample" if normalises else "none",
    }
    only_in_training = "dither", "nb_augmentation_prob", "nb_max_freq", "rng"
    config.finish("window_size", "window_stride", "pad_to", "pad_value", *only_in_training)
    return Model(values)


def from_espnet(config: Section) -> Model:
    """Its `normalize` is a layer of the model, which gets stored features too."""
    config.only(normalized=False, onesided=True, apply_stft=True)
    config.inner("frontend_conf").only(use_wpe=False, use_beamformer=False)
    rate = config.take("fs", 16000)
    if match := re.fullmatch(
        r"([0-9]{1,4}(?:\.[0-9]+)?)[kK]", rate if isinstance(rate, str) else ""
    ):
        rate = round(1000 * float(match[1]))
    size = config.number("n_fft", 512)
    values = MODELS["espnet"] | {
        "sample_frequency": Section(config.where, {"fs": rate}).number("fs", 0),
        "n_fft": size,
        "win_length": config.number("win_length", size, if_null=size),
        "hop_length": config.number("hop_length", 128),
        "window_type": config.choice("window", "hann", _TORCH_WINDOWS),
        "framing": "center" if config.switch("center", True) else "valid",
        "num_mel_bins": config.number("n_mels", 80),
        "low_freq": config.number("fmin", 0, if_null=0),
        "high_freq": config.number("fmax", 0, if_null=0),
        "mel_scale": "htk" if config.switch("htk", False) else "slaney",
    }
    config.finish()
    return Model(values)


def from_funasr(config: Section) -> Model:
    config.only(filter_length_min=-1, filter_length_max=-1)
    values = MODELS["funasr"] | {
        "sample_frequency": config.number("fs", 16000),
        "sample_scale": 32768 if config.switch("upsacle_samples", True) else 1,  # sic
        "window_type": config.choice("window", "hamming", _KALDI_WINDOWS),
        "num_mel_bins": config.number("n_mels", 80),
        "frame_length": config.number("frame_length", 25),
        "frame_shift": config.number("frame_shift", 10),
        "snip_edges": config.switch("snip_edges", True),
        "dither": config.number("dither", 0),
        "stack_frames": config.number("lfr_m", 1),
        "stack_shift": config.number("lfr_n", 1),
    }
    statistics = config.take("cmvn_file") or FUNASR_STATISTICS
    config.finish()
    return Model(values, statistics=str(statistics))


def from_wenet(dataset: Section) -> Model:
    """Its CMVN is a layer of the model, and its dither only for training."""
    kind = dataset.choice("feats_type", "fbank", {x: x for x in ("fbank", "mfcc", _LOG_MEL)})
    if kind == "fbank" and "fbank_conf" not in dataset:  # Other toolkits have a dataset_conf too.
        raise DataError(f"{dataset.where}: it has no fbank_conf, as WeNet's has", BY_FLAGS)
    config, resampling = dataset.inner(f"{kind}_conf"), dataset.inner("resample_conf")
    values = MODELS["whisper"] if kind == _LOG_MEL else MODEL | PRESETS["wenet"]
    values = values | {
        "sample_frequency": resampling.number("resample_rate", 16000),
        "channel": dataset.inner("singal_channel_conf").number("channel", 0),  # sic
        "num_mel_bins": config.number("num_mel_bins", 80 if kind == _LOG_MEL else 23),
    }
    if kind == _LOG_MEL:
        config.only(padding=0)
        values |= {
            **dict.fromkeys(("n_fft", "win_length"), config.number("n_fft", 400)),
            "hop_length": config.number("hop_length", 160),
            "high_freq": 0,
            "pad_to": config.number("max_duration", 30) * config.switch("pad_or_trim", False),
        }
    else:
        usual = {"frame_length": 25, "frame_shift": 10}
        usual |= {"num_ceps": 40, "low_freq": 20, "high_freq": 0} if kind == "mfcc" else {}
        values |= {name: config.number(name, value) for name, value in usual.items()}
        values["window_type"] = config.choice("window_type", "povey", _KALDI_WINDOWS)
    resampling.finish()
    config.finish("dither")
    dataset.finish(*_WENET_TRAINING, "fbank_conf", "mfcc_conf", f"{_LOG_MEL}_conf")
    return Model(values | {"use_energy": False}, "mfcc" if kind == "mfcc" else "fbank")
