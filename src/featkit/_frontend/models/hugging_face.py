"""The feature extractors of transformers. A silent config means the class's default."""

from collections.abc import Callable

from featkit._frontend.models.section import ConfigSection, ModelFrontEnd
from featkit._frontend.presets import MODEL_PRESETS, OptionValues

_OF_ANY = ("processor_class", "_processor_class", "return_attention_mask", "transformers_version")


def _whisper(config: ConfigSection, rate: float) -> OptionValues:
    config.only(padding_value=0)
    values = MODEL_PRESETS["whisper"] | {
        "num_mel_bins": config.number("feature_size", 80),
        **dict.fromkeys(("n_fft", "win_length"), config.number("n_fft", 400)),
        "hop_length": config.number("hop_length", 160),
        "pad_to": config.number("chunk_length", 30),
        "dither": config.number("dither", 0),
    }
    config.finish(*_OF_ANY, "n_samples", "nb_max_frames", "mel_filters")  # It works them out anew.
    return values


def _parakeet(config: ConfigSection, rate: float) -> OptionValues:
    config.only(padding_value=0)
    values = MODEL_PRESETS["parakeet"] | {
        "num_mel_bins": config.number("feature_size", 80),
        "n_fft": config.number("n_fft", 512),
        "win_length": config.number("win_length", 400),
        "hop_length": config.number("hop_length", 160),
        "preemphasis_coefficient": config.number("preemphasis", 0.97, if_null=0),
    }
    config.finish(*_OF_ANY)
    return values


def _ast(config: ConfigSection, rate: float) -> OptionValues:
    mean, deviation = config.number("mean", -4.2677393), config.number("std", 4.5689974)
    if not deviation:
        raise config.refusal("std", 0, "the values are divided by it")
    scales = config.switch("do_normalize", True)
    values = MODEL_PRESETS["ast"] | {
        "num_mel_bins": config.number("num_mel_bins", 128),
        "pad_to": config.number("max_length", 1024) * (rate // 100) / max(rate, 1),
        "value_shift": -mean if scales else 0,
        "value_scale": 1 / (2 * deviation) if scales else 1,
    }
    config.finish(*_OF_ANY, "feature_size", "padding_value")
    return values


def _seamless(config: ConfigSection, rate: float) -> OptionValues:
    config.only(stride=2)
    values = MODEL_PRESETS["w2v-bert"] | {
        "num_mel_bins": config.number("num_mel_bins", 80),
        "win_length": 400,
        "hop_length": 160,
        "stack_fill": config.number("padding_value", 0),
    }
    config.finish(*_OF_ANY, "feature_size", "language_code")
    return values


def _speech2text(config: ConfigSection, rate: float) -> OptionValues:
    names = "do_ceptral_normalize", "normalize_means", "normalize_vars"
    normalises, means, variances = (config.switch(name, True) for name in names)
    values = MODEL_PRESETS["speech2text"] | {
        "num_mel_bins": config.number("num_mel_bins", 80),
        "dither": config.number("dither", 0),
        "subtract_mean": normalises and means,
        "unit_variance": "population" if normalises and variances else "none",
    }
    config.finish(*_OF_ANY, "feature_size", "padding_value")
    return values


EXTRACTOR_READERS: dict[str, Callable[[ConfigSection, float], OptionValues]] = {
    "WhisperFeatureExtractor": _whisper,
    "ParakeetFeatureExtractor": _parakeet,
    "ASTFeatureExtractor": _ast,
    "SeamlessM4TFeatureExtractor": _seamless,
    "Speech2TextFeatureExtractor": _speech2text,
}


def from_transformers(config: ConfigSection) -> ModelFrontEnd:
    read = config.choice("feature_extractor_type", None, EXTRACTOR_READERS)
    config.only(padding_side="right")
    rate = config.number("sampling_rate", 16000)
    return ModelFrontEnd(read(config, rate) | {"sample_frequency": rate})
