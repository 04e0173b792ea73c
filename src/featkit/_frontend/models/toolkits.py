"""What NeMo's, ESPnet's, WeNet's and FunASR's YAML says of the model's input.

Each reader takes the whole config, since the loader and the model's class have a say beside the
front end itself. A setting that is left out has the default of its own toolkit.
"""

import re

from featkit._errors import DataError
from featkit._frontend.models.section import USE_FLAGS_HINT, ConfigSection, ModelFrontEnd
from featkit._frontend.options import EPSILON
from featkit._frontend.presets import LOADED_BY_TORCHAUDIO, MODEL_PRESETS, OptionValues

_TORCH_WINDOWS = {"hann": "hanning", "hamming": "hamming", "blackman": "blackman"}
_KALDI_WINDOWS = {name: name for name in ("povey", "hamming", "hanning", "rectangular", "blackman")}

# NeMo

_NEMO_CLASS = "AudioToMelSpectrogramPreprocessor"
_NEMO_GUARDS = {"tiny": 2.0**-126, "eps": EPSILON}  # of float32
# With these, its loaders cut, pad or augment the audio.
_NEMO_CHANGES = (
    *("trim_silence", "normalize_db", "augmentor", "noise_path", "perturb_speed"),
    *("concatenate_samples", "truncate_duration", "cut_into_windows_duration", "pad_min_duration"),
    *("rir_enabled", "lowpass_enabled", "compression_enabled", "clipping_enabled"),
)


def from_nemo(model: ConfigSection) -> ModelFrontEnd:
    values = _nemo_preprocessor(model.inner("preprocessor"))
    if _is_before_nemo_2_5(model):
        values |= {"edges": "reflect", "drop_last_frame": False}
    # The sets for evaluation say how audio reaches the model when it is not being trained.
    for name in ("validation_ds", "test_ds"):
        if isinstance(model.peek(name), dict):
            return ModelFrontEnd(values | _nemo_loader(model.inner(name)))
    return ModelFrontEnd(values)


def _is_before_nemo_2_5(model: ConfigSection) -> bool:
    if (version := model.take("nemo_version")) is None:
        # NeMo stamps a saved model with `target`, and did so before it recorded its version.
        return "target" in model
    numbers = isinstance(version, str | float) and re.match(r"(\d{1,4})\.(\d{1,4})", str(version))
    if not numbers:
        raise model.refusal("nemo_version", version, "it should be a version such as 2.4.0")
    return (int(numbers[1]), int(numbers[2])) < (2, 5)


def _nemo_loader(dataset: ConfigSection) -> OptionValues:
    """Its classic loader resamples with librosa, and lhotse's with torchaudio's filter."""
    for name in _NEMO_CHANGES:
        if value := dataset.take(name):
            raise dataset.refusal(name, value, "featkit does not change the audio in that way")
    is_mixed = dataset.peek("channel_selector") in (None, "average")
    return {
        "resampler": "kaldi" if dataset.switch("use_lhotse", False) else "soxr",
        "channel": "mix" if is_mixed else dataset.number("channel_selector", 0),
    }


def _nemo_preprocessor(config: ConfigSection) -> OptionValues:
    target = config.take("_target_")
    if not (isinstance(target, str) and target.rpartition(".")[2] == _NEMO_CLASS):
        raise config.refusal("_target_", target, f"featkit knows only {_NEMO_CLASS}")
    config.only(frame_splicing=1, exact_pad=False, use_torchaudio=False)
    rate = config.number("sample_rate", 16000)

    def samples(name: str, seconds: float) -> float:
        count = config.number(f"n_{name}", 0, if_null=0)
        return count or int(config.number(name, seconds, if_null=0) * rate)

    if config.peek("log_zero_guard_value") in tuple(_NEMO_GUARDS):
        guard = config.choice("log_zero_guard_value", None, _NEMO_GUARDS)
    else:
        guard = config.number("log_zero_guard_value", 2.0**-24)
    adds = config.choice("log_zero_guard_type", "add", {"add": True, "clamp": False})
    by_bin = {"per_feature": True} | dict.fromkeys(("NA", "none", None, False), False)
    normalises = config.choice("normalize", "per_feature", by_bin)
    values = MODEL_PRESETS["parakeet"] | {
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
    only_in_batches, ignored_by_nemo = ("pad_to", "pad_value"), ("stft_conv", "stft_exact_pad")
    config.finish(
        "window_size", "window_stride", *only_in_training, *only_in_batches, *ignored_by_nemo
    )
    return values


# ESPnet

# The settings of its trainer, and the blocks of its tasks that have no default front end.
_ESPNET_TRAINER = (
    *("best_model_criterion", "keep_nbest_models", "batch_bins", "batch_type"),
    "preprocessor_conf",
)
_ESPNET_OTHER_TASKS = "separator", "extractor", "feats_extract", "tts", "svs", "codec", "lm"
# Whether each preprocessor pads the audio to `speech_length`.
_ESPNET_PADS = {"default": False, "common": False, "multi": False, "s2t": True, "s2t_ctc": True}
# What a preprocessor does only in training, or to the text.
_ESPNET_HARMLESS = """
    rir_scp rir_apply_prob noise_scp noise_apply_prob noise_db_range short_noise_thres
    data_aug_effects data_aug_num data_aug_prob min_sample_size audio_pad_value
    speech_init_silence speech_resolution speech_name text_name text_prev_name text_ctc_name
    text_prev_apply_prob time_apply_prob lang_apply_prob na_symbol notime_symbol nolang_symbol
    first_time_symbol last_time_symbol unk_symbol space_symbol nonsplit_symbol delimiter
    speaker_change_symbol whisper_language whisper_task tokenizer_encode_conf
"""


def is_espnet_recipe(root: ConfigSection) -> bool:
    """For a config that does not mention its front end."""
    has_encoder = "encoder" in root or "encoder_conf" in root
    is_other_task = any(name in root for name in _ESPNET_OTHER_TASKS)
    return has_encoder and not is_other_task and any(name in root for name in _ESPNET_TRAINER)


def from_espnet(root: ConfigSection) -> ModelFrontEnd:
    """Its `normalize` is a layer of the model, which gets stored features too."""
    if (columns := root.take("input_size")) is not None:
        raise root.refusal("input_size", columns, "such a model has no front end of its own")
    if separator := root.take("enh_separator"):
        raise root.refusal("enh_separator", separator, "featkit does not enhance the audio")
    config = root.inner("frontend_conf")
    config.only(normalized=False, onesided=True, apply_stft=True)
    config.inner("frontend_conf").only(use_wpe=False, use_beamformer=False)
    rate, size = _espnet_rate(config), config.number("n_fft", 512)
    values = MODEL_PRESETS["espnet"] | {
        "sample_frequency": rate,
        "n_fft": size,
        "win_length": config.number("win_length", size, if_null=size),
        "hop_length": config.number("hop_length", 128),
        "window_type": config.choice("window", "hann", _TORCH_WINDOWS | {None: "rectangular"}),
        "framing": "center" if config.switch("center", True) else "valid",
        "num_mel_bins": config.number("n_mels", 80),
        "low_freq": config.number("fmin", 0, if_null=0),
        "high_freq": config.number("fmax", 0, if_null=0),
        "mel_scale": "htk" if config.switch("htk", False) else "slaney",
    }
    config.finish()
    return ModelFrontEnd(values | _espnet_preprocessor(root, rate))


def _espnet_rate(config: ConfigSection) -> float:
    """It may be written as 16k."""
    rate = config.take("fs", 16000)
    if match := isinstance(rate, str) and re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]+)?)[kK]", rate):
        return round(1000 * float(match[1]))
    return ConfigSection(config.where, {"fs": rate}).number("fs", 0)


def _espnet_preprocessor(root: ConfigSection, rate: float) -> OptionValues:
    config, values = root.inner("preprocessor_conf"), OptionValues()
    # A recipe need not name its preprocessor, and only one that pads has these settings.
    usual = "s2t" if "speech_length" in config or "notime_symbol" in config else "default"
    pads, own_rate = root.choice("preprocessor", usual, _ESPNET_PADS), _espnet_rate(config)
    if pads:  # Its inference pads even if the preprocessor is not used.
        values["pad_to"] = config.number("speech_length", 30) * own_rate // 1 / max(rate, 1)
    level = root.number("speech_volume_normalize", 0, if_null=0)
    level = config.number("speech_volume_normalize", level, if_null=level)
    mixes = config.switch("force_single_channel", False)
    config.finish(*_ESPNET_HARMLESS.split())
    if not root.switch("use_preprocessor", True):
        return values
    if level:  # ESPnet takes the peak of all channels, so the user must choose among several.
        return values | {"normalize_peak": level, "channel": -1}
    return values | {"channel": "mix" if mixes else 0}


# FunASR

FUNASR_FRONT_ENDS = "WavFrontend", "wav_frontend"
FUNASR_STATISTICS = "am.mvn"  # It loads a file of this name beside the config, if there is one.
# These classes ignore the config's front end. The first kind computes fbank in its own code, and
# the second hands the samples on.
_FUNASR_SPEAKERS = "CAMPPlus", "ERes2NetV2", "iic/speech_eres2netv2_sv_zh-cn_16k-common"
_FUNASR_NO_FBANK = re.compile("Emotion2vec|SileroVad|CTTransformer|Qwen|GLM-?ASR|MOSS-Transcribe")


def is_funasr_speaker_model(root: ConfigSection) -> bool:
    """WeSpeaker has a CAMPPlus too, with another front end, and it has no model_conf."""
    is_funasr = "model_conf" in root or "frontend" in root
    return is_funasr and root.peek("model") in _FUNASR_SPEAKERS


def from_funasr(root: ConfigSection) -> ModelFrontEnd:
    if is_funasr_speaker_model(root):
        return ModelFrontEnd(LOADED_BY_TORCHAUDIO | {"sample_scale": 1.0, "subtract_mean": True})
    if isinstance(name := root.take("model"), str) and _FUNASR_NO_FBANK.search(name):
        raise root.refusal("model", name, "that class does not use the config's front end")
    config = root.inner("frontend_conf")
    values = MODEL_PRESETS["funasr"] | {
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
    statistics = config.text("cmvn_file") or FUNASR_STATISTICS
    config.finish("filter_length_min", "filter_length_max")  # FunASR does not use them.
    return ModelFrontEnd(values, cmvn_file=statistics)


# WeNet

_LOG_MEL = "log_mel_spectrogram"
# What it does to a training set, or with its text.
_WENET_HARMLESS = [
    f"{name}{ending}"
    for name in (
        *("filter", "speed_perturb", "spec_aug", "spec_sub", "spec_trim", "shuffle", "sort"),
        *("list_shuffle", "batch", "speaker", "language", "cycle", "split_num", "split_with_space"),
    )
    for ending in ("", "_conf")
]


def from_wenet(root: ConfigSection) -> ModelFrontEnd:
    """Its CMVN is a layer of the model, and its dither only for training."""
    dataset = root.inner("dataset_conf")
    kind = dataset.choice("feats_type", "fbank", {x: x for x in ("fbank", "mfcc", _LOG_MEL)})
    if kind == "fbank" and "fbank_conf" not in dataset:  # Other toolkits have a dataset_conf too.
        raise DataError(f"{dataset.where}: it has no fbank_conf, as WeNet's has", USE_FLAGS_HINT)
    config, resampling = dataset.inner(f"{kind}_conf"), dataset.inner("resample_conf")
    channels = dataset.inner("singal_channel_conf")  # sic
    values = (MODEL_PRESETS["whisper"] if kind == _LOG_MEL else {}) | LOADED_BY_TORCHAUDIO
    values |= {
        "segment_rounding": "truncate-ends",
        "sample_frequency": resampling.number("resample_rate", 16000),
        "channel": channels.number("channel", 0),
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
    channels.finish()
    config.finish("dither")
    dataset.finish(*_WENET_HARMLESS, "fbank_conf", "mfcc_conf", f"{_LOG_MEL}_conf")
    return ModelFrontEnd(values | {"use_energy": False}, "mfcc" if kind == "mfcc" else "fbank")
