"""What the YAML of NeMo, ESPnet, FunASR and WeNet says of a model's input.

Each `from_` function takes the whole config, because the data loader and the model's class affect
the features too. It gives the features for inference, so what a toolkit does only in training is
left out. A setting that the config lacks has the default of its own toolkit.
"""

import re

from featkit._engines.constants import EPSILON, INT16_SCALE
from featkit._errors import DataError
from featkit._frontend.models.section import USE_FLAGS_HINT, ConfigSection, ModelFrontEnd
from featkit._frontend.presets import LOADED_BY_TORCHAUDIO, MODEL_PRESETS, OptionValues

# From the toolkits' names of windows to featkit's.
_TORCH_WINDOWS = {"hann": "hanning", "hamming": "hamming", "blackman": "blackman"}
_KALDI_WINDOWS = {name: name for name in ("povey", "hamming", "hanning", "rectangular", "blackman")}

# NeMo

_NEMO_PREPROCESSOR = "AudioToMelSpectrogramPreprocessor"
_NEMO_LOG_GUARDS = {"tiny": 2.0**-126, "eps": EPSILON}  # as in torch.finfo(torch.float32)
# With any of these, its loaders cut, pad or augment the audio.
_NEMO_AUDIO_CHANGES = """
    trim_silence normalize_db augmentor noise_path perturb_speed concatenate_samples
    truncate_duration cut_into_windows_duration pad_min_duration rir_enabled lowpass_enabled
    compression_enabled clipping_enabled
"""


def from_nemo(model: ConfigSection) -> ModelFrontEnd:
    values = _nemo_preprocessor(model.subsection("preprocessor"))
    if _is_before_nemo_2_5(model):
        values |= {"edges": "reflect", "drop_last_frame": False}
    # The datasets for evaluation say how audio reaches the model when it is not being trained.
    for name in ("validation_ds", "test_ds"):
        if isinstance(model.peek(name), dict):
            return ModelFrontEnd(values | _nemo_loader(model.subsection(name)))
    return ModelFrontEnd(values)


def _nemo_preprocessor(config: ConfigSection) -> OptionValues:
    target = config.take("_target_")
    if not (isinstance(target, str) and target.rpartition(".")[2] == _NEMO_PREPROCESSOR):
        raise config.setting_error("_target_", target, f"featkit knows only {_NEMO_PREPROCESSOR}")
    config.require(frame_splicing=1, exact_pad=False, use_torchaudio=False)
    rate = config.number("sample_rate", 16000)

    def size_in_samples(name: str, default_seconds: float) -> float:
        """`n_window_size` is in samples, for example, and it beats `window_size` in seconds."""
        samples = config.number(f"n_{name}", 0, if_null=0)
        return samples or int(config.number(name, default_seconds, if_null=0) * rate)

    # The guard keeps zeros out of the logarithm, as an offset or as a floor.
    if config.peek("log_zero_guard_value") in tuple(_NEMO_LOG_GUARDS):
        guard = config.choice("log_zero_guard_value", None, _NEMO_LOG_GUARDS)
    else:
        guard = config.number("log_zero_guard_value", 2.0**-24)
    is_guard_added = config.choice("log_zero_guard_type", "add", {"add": True, "clamp": False})
    normalisations = {"per_feature": True, "NA": False, "none": False, None: False, False: False}
    normalises = config.choice("normalize", "per_feature", normalisations)
    values = MODEL_PRESETS["parakeet"] | {
        "sample_frequency": rate,
        "win_length": size_in_samples("window_size", 0.02),
        "hop_length": size_in_samples("window_stride", 0.01),
        "n_fft": config.number("n_fft", 0, if_null=0),
        "window_type": config.choice("window", "hann", _TORCH_WINDOWS),
        "preemphasis_coefficient": config.number("preemph", 0.97, if_null=0),
        "num_mel_bins": config.number("features", 64),
        "low_freq": config.number("lowfreq", 0),
        "high_freq": config.number("highfreq", 0, if_null=0),
        "mel_norm": config.choice("mel_norm", "slaney", {"slaney": "slaney", None: "none"}),
        "use_power": config.choice("mag_power", 2, {2: True, 1: False}),
        "use_log_fbank": config.boolean("log", True),
        "log_offset": guard if is_guard_added else 0,
        "log_floor": 0 if is_guard_added else guard,
        "subtract_mean": normalises,
        "unit_variance": "sample" if normalises else "none",
    }
    overruled = "window_size", "window_stride"
    only_in_training = "dither", "nb_augmentation_prob", "nb_max_freq", "rng"
    only_in_batches = "pad_to", "pad_value"
    ignored_by_nemo = "stft_conv", "stft_exact_pad"
    config.finish(*overruled, *only_in_training, *only_in_batches, *ignored_by_nemo)
    return values


def _is_before_nemo_2_5(model: ConfigSection) -> bool:
    """NeMo 2.5 changed what lies beyond the ends of the audio, and the number of frames."""
    version = model.take("nemo_version")
    if version is None:
        # NeMo stamps a saved model with `target`, and did so before it recorded its version.
        return "target" in model
    numbers = isinstance(version, str | float) and re.match(r"(\d{1,4})\.(\d{1,4})", str(version))
    if not numbers:
        raise model.setting_error("nemo_version", version, "it should be a version such as 2.4.0")
    major, minor = map(int, numbers.groups())
    return (major, minor) < (2, 5)


def _nemo_loader(dataset: ConfigSection) -> OptionValues:
    """NeMo's classic loader resamples with librosa, and lhotse's with torchaudio's filter."""
    for name in _NEMO_AUDIO_CHANGES.split():
        if value := dataset.take(name):
            why = "featkit does not change the audio in that way"
            raise dataset.setting_error(name, value, why)
    is_mixed = dataset.peek("channel_selector") in (None, "average")
    return {
        "resampler": "kaldi" if dataset.boolean("use_lhotse", False) else "soxr",
        "channel": "mix" if is_mixed else dataset.number("channel_selector", 0),
    }


# ESPnet

_ESPNET_TRAINER_SETTINGS = (
    "best_model_criterion",
    "keep_nbest_models",
    "batch_bins",
    "batch_type",
    "preprocessor_conf",
)
# These blocks mark the tasks that do not have the default front end.
_ESPNET_OTHER_TASKS = "separator", "extractor", "feats_extract", "tts", "svs", "codec", "lm"
# For each preprocessor, whether it pads the audio to `speech_length`.
_ESPNET_PADS = {"default": False, "common": False, "multi": False, "s2t": True, "s2t_ctc": True}
# What a preprocessor does only in training, or only to the text.
_ESPNET_HARMLESS = """
    rir_scp rir_apply_prob noise_scp noise_apply_prob noise_db_range short_noise_thres
    data_aug_effects data_aug_num data_aug_prob min_sample_size audio_pad_value
    speech_init_silence speech_resolution speech_name text_name text_prev_name text_ctc_name
    text_prev_apply_prob time_apply_prob lang_apply_prob na_symbol notime_symbol nolang_symbol
    first_time_symbol last_time_symbol unk_symbol space_symbol nonsplit_symbol delimiter
    speaker_change_symbol whisper_language whisper_task tokenizer_encode_conf
"""


def is_espnet_recipe(root: ConfigSection) -> bool:
    """Recognise a recipe that takes the default front end, and so does not mention one."""
    has_encoder = "encoder" in root or "encoder_conf" in root
    has_trainer = any(name in root for name in _ESPNET_TRAINER_SETTINGS)
    is_other_task = any(name in root for name in _ESPNET_OTHER_TASKS)
    return has_encoder and has_trainer and not is_other_task


def from_espnet(root: ConfigSection) -> ModelFrontEnd:
    """ESPnet's `normalize` is left out. As a layer of the model, it runs on any features."""
    input_size = root.take("input_size")
    if input_size is not None:
        why = "such a model has no front end of its own"
        raise root.setting_error("input_size", input_size, why)
    if separator := root.take("enh_separator"):
        raise root.setting_error("enh_separator", separator, "featkit does not enhance the audio")
    config = root.subsection("frontend_conf")
    config.require(normalized=False, onesided=True, apply_stft=True)
    config.subsection("frontend_conf").require(use_wpe=False, use_beamformer=False)
    rate = _espnet_rate(config)
    n_fft = config.number("n_fft", 512)
    values = MODEL_PRESETS["espnet"] | {
        "sample_frequency": rate,
        "n_fft": n_fft,
        "win_length": config.number("win_length", n_fft, if_null=n_fft),
        "hop_length": config.number("hop_length", 128),
        "window_type": config.choice("window", "hann", _TORCH_WINDOWS | {None: "rectangular"}),
        "framing": "center" if config.boolean("center", True) else "valid",
        "num_mel_bins": config.number("n_mels", 80),
        "low_freq": config.number("fmin", 0, if_null=0),
        "high_freq": config.number("fmax", 0, if_null=0),
        "mel_scale": "htk" if config.boolean("htk", False) else "slaney",
    }
    config.finish()
    return ModelFrontEnd(values | _espnet_preprocessor(root, rate))


def _espnet_rate(config: ConfigSection) -> float:
    """Read `fs`, which may be written as 16k."""
    rate = config.take("fs", 16000)
    in_khz = isinstance(rate, str) and re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]+)?)[kK]", rate)
    if in_khz:
        return round(1000 * float(in_khz[1]))
    return ConfigSection(config.where, {"fs": rate}).number("fs", 0)


def _espnet_preprocessor(root: ConfigSection, model_rate: float) -> OptionValues:
    """The preprocessor may pad the audio, scale it and mix its channels, before the front end."""
    config = root.subsection("preprocessor_conf")
    # A recipe need not name its preprocessor, but only one that pads has these settings.
    has_padding_settings = "speech_length" in config or "notime_symbol" in config
    pads = root.choice("preprocessor", "s2t" if has_padding_settings else "default", _ESPNET_PADS)
    preprocessor_rate = _espnet_rate(config)
    values: OptionValues = {}
    if pads:  # ESPnet's inference pads even if the preprocessor is not used.
        samples = config.number("speech_length", 30) * preprocessor_rate // 1
        values["pad_to"] = samples / max(model_rate, 1)
    peak = root.number("speech_volume_normalize", 0, if_null=0)
    peak = config.number("speech_volume_normalize", peak, if_null=peak)
    mixes_channels = config.boolean("force_single_channel", False)
    config.finish(*_ESPNET_HARMLESS.split())
    if not root.boolean("use_preprocessor", True):
        return values
    if peak:  # ESPnet takes the peak of all channels, so the user must choose among several.
        return values | {"normalize_peak": peak, "channel": -1}
    return values | {"channel": "mix" if mixes_channels else 0}


# FunASR

FUNASR_FRONT_ENDS = "WavFrontend", "wav_frontend"
FUNASR_CMVN_FILE = "am.mvn"  # FunASR loads a file of this name beside the config, if there is one.
# These classes ignore the config's front end. The speaker models compute fbank in their own code,
# and the others pass the samples on.
_FUNASR_SPEAKER_MODELS = "CAMPPlus", "ERes2NetV2", "iic/speech_eres2netv2_sv_zh-cn_16k-common"
_FUNASR_NO_FBANK = re.compile("Emotion2vec|SileroVad|CTTransformer|Qwen|GLM-?ASR|MOSS-Transcribe")


def is_funasr_speaker_model(root: ConfigSection) -> bool:
    """WeSpeaker has a CAMPPlus too, with another front end, but its config has no model_conf."""
    is_funasr = "model_conf" in root or "frontend" in root
    return is_funasr and root.peek("model") in _FUNASR_SPEAKER_MODELS


def from_funasr(root: ConfigSection) -> ModelFrontEnd:
    if is_funasr_speaker_model(root):
        return ModelFrontEnd(LOADED_BY_TORCHAUDIO | {"sample_scale": 1.0, "subtract_mean": True})
    model_class = root.take("model")
    if isinstance(model_class, str) and _FUNASR_NO_FBANK.search(model_class):
        why = "that class does not use the config's front end"
        raise root.setting_error("model", model_class, why)
    config = root.subsection("frontend_conf")
    values = MODEL_PRESETS["funasr"] | {
        "sample_frequency": config.number("fs", 16000),
        "sample_scale": INT16_SCALE if config.boolean("upsacle_samples", True) else 1,  # sic
        "window_type": config.choice("window", "hamming", _KALDI_WINDOWS),
        "num_mel_bins": config.number("n_mels", 80),
        "frame_length": config.number("frame_length", 25),
        "frame_shift": config.number("frame_shift", 10),
        "snip_edges": config.boolean("snip_edges", True),
        "dither": config.number("dither", 0),
        "stack_frames": config.number("lfr_m", 1),
        "stack_shift": config.number("lfr_n", 1),
    }
    cmvn_file = config.text("cmvn_file") or FUNASR_CMVN_FILE
    config.finish("filter_length_min", "filter_length_max")  # FunASR does not use them.
    return ModelFrontEnd(values, cmvn_file=cmvn_file)


# WeNet

_WENET_LOG_MEL = "log_mel_spectrogram"  # Whisper's features
_WENET_TYPES = "fbank", "mfcc", _WENET_LOG_MEL
# What its dataset does only in training, or only to the text. Each may also have a `_conf`.
_WENET_HARMLESS = """
    filter speed_perturb spec_aug spec_sub spec_trim shuffle sort list_shuffle batch speaker
    language cycle split_num split_with_space
"""


def from_wenet(root: ConfigSection) -> ModelFrontEnd:
    """WeNet's CMVN is a layer of the model, and its dither is only for training."""
    dataset = root.subsection("dataset_conf")
    feats_type = dataset.choice("feats_type", "fbank", {name: name for name in _WENET_TYPES})
    if feats_type == "fbank" and "fbank_conf" not in dataset:  # Others have a dataset_conf too.
        raise DataError(f"{dataset.where}: it has no fbank_conf, as WeNet's has", USE_FLAGS_HINT)
    config = dataset.subsection(f"{feats_type}_conf")
    resampling = dataset.subsection("resample_conf")
    channels = dataset.subsection("singal_channel_conf")  # sic
    loading = LOADED_BY_TORCHAUDIO | {
        "segment_rounding": "truncate-ends",
        "sample_frequency": resampling.number("resample_rate", 16000),
        "channel": channels.number("channel", 0),
    }
    if feats_type == _WENET_LOG_MEL:
        values = MODEL_PRESETS["whisper"] | loading | _wenet_log_mel(config)
    else:
        values = loading | _wenet_kaldi_features(config, is_mfcc=feats_type == "mfcc")
    resampling.finish()
    channels.finish()
    config.finish("dither")
    harmless = _WENET_HARMLESS.split()
    dataset.finish(*harmless, *(f"{name}_conf" for name in (*harmless, *_WENET_TYPES)))
    return ModelFrontEnd(
        values | {"use_energy": False}, "mfcc" if feats_type == "mfcc" else "fbank"
    )


def _wenet_log_mel(config: ConfigSection) -> OptionValues:
    config.require(padding=0)
    n_fft = config.number("n_fft", 400)
    window_seconds = config.number("max_duration", 30)
    return {
        "num_mel_bins": config.number("num_mel_bins", 80),
        "n_fft": n_fft,
        "win_length": n_fft,
        "hop_length": config.number("hop_length", 160),
        "high_freq": 0,
        "pad_to": window_seconds if config.boolean("pad_or_trim", False) else 0,
    }


def _wenet_kaldi_features(config: ConfigSection, *, is_mfcc: bool) -> OptionValues:
    """WeNet passes these to torchaudio's copy of Kaldi's code, so they have Kaldi's names."""
    defaults = {"num_mel_bins": 23, "frame_length": 25, "frame_shift": 10}
    if is_mfcc:
        defaults |= {"num_ceps": 40, "low_freq": 20, "high_freq": 0}
    values: OptionValues = {name: config.number(name, value) for name, value in defaults.items()}
    return values | {"window_type": config.choice("window_type", "povey", _KALDI_WINDOWS)}
