"""The feature extractors of transformers, as their preprocessor_config.json describes them.

Each class has a reader, which starts from the preset for that class. A setting that the config
leaves out has the class's own default.
"""

from collections.abc import Callable

from featkit._frontend.models.section import ConfigSection, ModelFrontEnd
from featkit._frontend.presets import MODEL_PRESETS, OptionValues

# Any extractor may have these, and they change no feature.
_HARMLESS = ("processor_class", "_processor_class", "return_attention_mask", "transformers_version")


def from_transformers(config: ConfigSection) -> ModelFrontEnd:
    read = config.choice("feature_extractor_type", None, EXTRACTOR_READERS)
    config.require(padding_side="right")
    rate = config.number("sampling_rate", 16000)
    return ModelFrontEnd(read(config, rate) | {"sample_frequency": rate})


def _whisper(config: ConfigSection, rate: float) -> OptionValues:
    config.require(padding_value=0)
    n_fft = config.number("n_fft", 400)
    values = MODEL_PRESETS["whisper"] | {
        "num_mel_bins": config.number("feature_size", 80),
        "n_fft": n_fft,
        "win_length": n_fft,
        "hop_length": config.number("hop_length", 160),
        "pad_to": config.number("chunk_length", 30),
        "dither": config.number("dither", 0),
    }
    # The class ignores these three in a config, and works them out from the others.
    config.finish(*_HARMLESS, "n_samples", "nb_max_frames", "mel_filters")
    return values


def _parakeet(config: ConfigSection, rate: float) -> OptionValues:
    config.require(padding_value=0)
    values = MODEL_PRESETS["parakeet"] | {
        "num_mel_bins": config.number("feature_size", 80),
        "n_fft": config.number("n_fft", 512),
        "win_length": config.number("win_length", 400),
        "hop_length": config.number("hop_length", 160),
        "preemphasis_coefficient": config.number("preemphasis", 0.97, if_null=0),
    }
    config.finish(*_HARMLESS)
    return values


def _ast(config: ConfigSection, rate: float) -> OptionValues:
    mean = config.number("mean", -4.2677393)
    deviation = config.number("std", 4.5689974)
    if not deviation:
        raise config.setting_error("std", 0, "the values are divided by it")
    normalises = config.boolean("do_normalize", True)
    hop_length = rate // 100  # max_length counts frames of 10 ms.
    values = MODEL_PRESETS["ast"] | {
        "num_mel_bins": config.number("num_mel_bins", 128),
        "pad_to": config.number("max_length", 1024) * hop_length / max(rate, 1),
        "value_shift": -mean if normalises else 0,
        "value_scale": 1 / (2 * deviation) if normalises else 1,
    }
    config.finish(*_HARMLESS, "feature_size", "padding_value")
    return values


def _seamless(config: ConfigSection, rate: float) -> OptionValues:
    config.require(stride=2)
    values = MODEL_PRESETS["w2v-bert"] | {
        "num_mel_bins": config.number("num_mel_bins", 80),
        "win_length": 400,
        "hop_length": 160,
        "stack_fill": config.number("padding_value", 0),
    }
    config.finish(*_HARMLESS, "feature_size", "language_code")
    return values


def _speech2text(config: ConfigSection, rate: float) -> OptionValues:
    normalises = config.boolean("do_ceptral_normalize", True)  # sic
    means = config.boolean("normalize_means", True)
    variances = config.boolean("normalize_vars", True)
    values = MODEL_PRESETS["speech2text"] | {
        "num_mel_bins": config.number("num_mel_bins", 80),
        "dither": config.number("dither", 0),
        "subtract_mean": normalises and means,
        "unit_variance": "population" if normalises and variances else "none",
    }
    config.finish(*_HARMLESS, "feature_size", "padding_value")
    return values


# By the name of the class. A reader gets the config and its sample rate.
EXTRACTOR_READERS: dict[str, Callable[[ConfigSection, float], OptionValues]] = {
    "WhisperFeatureExtractor": _whisper,
    "ParakeetFeatureExtractor": _parakeet,
    "ASTFeatureExtractor": _ast,
    "SeamlessM4TFeatureExtractor": _seamless,
    "Speech2TextFeatureExtractor": _speech2text,
}
