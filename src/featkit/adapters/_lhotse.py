"""The two adapters for lhotse.

- `Extractor` presents any `FrontEnd` as one of lhotse's extractors.
- `_faster_copy` keeps lhotse's own `Fbank` or `Mfcc`, and puts featkit's kernel inside it.

Importing this module registers the extractors' names, which lhotse's manifests carry. Users'
pickles name this module and its classes, so neither can be renamed without an entry in `_former`.
"""

import copy
import dataclasses
from typing import Any, Self

import numpy as np
import torch
from lhotse import Fbank, Mfcc
from lhotse.features.base import FeatureExtractor, register_extractor
from lhotse.features.kaldi.layers import Wav2LogFilterBank, Wav2MFCC
from lhotse.utils import compute_num_frames_from_samples

from featkit._errors import UsageError
from featkit._frontend.front_end import FrontEnd, spec_of
from featkit._frontend.kinds import FbankOptions, PitchOptions
from featkit._frontend.models.section import ConfigSection
from featkit._frontend.module import FrontEndModule
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.resolver import inline_config
from featkit._rows import Array
from featkit.adapters._probe import features_agree, mismatch_error, probe_signal, with_adapter_hint

# Frames of 25 ms every 10 ms, with snipped edges, are at most this many short of lhotse's count.
_MOST_FRAMES_TO_ADJUST = 2
# The settings of lhotse's Fbank and Mfcc that have the names of featkit's options.
_SAME_NAMES = "round_to_power_of_two", "remove_dc_offset", "window_type", "low_freq", "high_freq"


def adapt(front: object) -> Any:
    if type(front) in (Fbank, Mfcc):
        with with_adapter_hint():
            return _faster_copy(front)
    if not isinstance(front, FrontEnd):
        kind = type(front).__name__
        raise UsageError(f"for_lhotse takes a featkit.FrontEnd, an Fbank or an Mfcc, not a {kind}")
    return _extractor_for(front)


# A front end as an extractor


def _extractor_for(front: FrontEnd) -> "Extractor":
    pipeline = spec_of(front).pipeline()
    if pipeline.options.pad_to:
        raise UsageError("lhotse's features must last as long as their audio", "Pass pad_to=0.")
    for step in pipeline.then_steps:
        if step.table:
            cause = f"{step.name} looks up each utterance's key, and lhotse gives an extractor none"
            raise UsageError(cause, "Give the step one matrix for all, or drop it.")
    extractor_class = LogMelExtractor if _gives_log_mel_power(pipeline) else Extractor
    return extractor_class(Config(pipeline.options.name, front.config()))


def _gives_log_mel_power(pipeline: Pipeline) -> bool:
    """Whether every column is the natural logarithm of a filter's power, and nothing more."""
    options = pipeline.options
    if not isinstance(options, FbankOptions) or not options.use_power or options.use_energy:
        return False
    if pipeline.frame_steps or pipeline.then_steps or options.with_pitch:
        return False
    logarithm = pipeline.plan.log
    return logarithm is not None and logarithm.scale == 1


@dataclasses.dataclass
class Config:
    """What lhotse saves of an `Extractor`: the arguments of `FrontEnd.from_config`."""

    features: str = "fbank"
    config: str = ""

    def to_dict(self) -> dict[str, str]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, str]) -> Self:
        return cls(**fields)


@register_extractor
class Extractor(FeatureExtractor):  # type: ignore[misc]
    """Any front end, behind lhotse's interface. Samples are NumPy arrays or torch tensors."""

    name = "featkit"
    config_type = Config

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        text = inline_config("lhotse's config", self.config.config)
        self.front = FrontEnd.from_config(text, features=self.config.features)

    @property
    def frame_shift(self) -> float:
        return spec_of(self.front).pipeline().frame_seconds

    def feature_dim(self, sampling_rate: int) -> int:
        return self.front.columns

    def extract(self, samples: Any, sampling_rate: int) -> Any:
        """lhotse works out the number of frames from the duration, and refuses any other number.

        So the last frames are dropped, or the last one is repeated, to fit.
        """
        frame_shift = self.frame_shift
        if round(frame_shift * sampling_rate, 9) % 1:  # The shift is no whole number of samples.
            cause = f"lhotse cannot count these frames in audio at {sampling_rate} Hz"
            raise UsageError(cause, f"Use cuts.resample({spec_of(self.front).default_rate}) first.")
        samples = self._one_channel(samples)
        rows = self.front(samples, sampling_rate, key=self._random_key())
        expected = compute_num_frames_from_samples(len(samples), frame_shift, sampling_rate)
        if abs(expected - len(rows)) > _MOST_FRAMES_TO_ADJUST:
            raise UsageError(
                f"lhotse expects {expected} frames of this cut, "
                f"and the front end gives {len(rows)}",
                "Pass snip_edges=False.",
            )
        if expected <= len(rows):
            return rows[:expected]
        return rows[np.arange(expected).clip(0, len(rows) - 1)]

    def extract_batch(self, samples: Any, sampling_rate: int, lengths: Any = None) -> Any:
        """Each clip is computed without its padding, which would change a mean or a peak."""
        if lengths is not None:
            clips = [
                clip[:length].numpy() for clip, length in zip(samples.cpu(), lengths, strict=True)
            ]
            rows = super().extract_batch(clips, sampling_rate)
            return rows[0] if len(clips) == 1 else rows
        if isinstance(samples, torch.Tensor) and samples.ndim == 1:
            return self.extract(samples, sampling_rate)
        return super().extract_batch(samples, sampling_rate)

    def _random_key(self) -> str:
        """A key seeds the dither and the noise in pitch, and lhotse passes none.

        So one is drawn from torch's generator, which lhotse's own dither uses and which its
        loaders seed in each worker.
        """
        options = spec_of(self.front).features
        has_noise = isinstance(options, PitchOptions) or options.with_pitch or options.dither
        return str(int(torch.randint(2**62, (), device="cpu"))) if has_noise else ""

    def _one_channel(self, samples: Any) -> Any:
        """Take the front end's channel from lhotse's (channels, samples)."""
        if samples.ndim != 2:
            return samples
        channel = spec_of(self.front).channel
        if isinstance(channel, str):  # "mix"
            return samples.mean(0) if len(samples) > 1 else samples[0]
        if channel >= len(samples):
            raise UsageError(f"a cut of {len(samples)} channels has no channel {channel}")
        return samples[max(channel, 0)]


@register_extractor
class LogMelExtractor(Extractor):
    """An extractor of natural logarithms of power, which lhotse can mix without the audio."""

    name = "featkit-fbank"
    mix = staticmethod(Fbank.mix)
    compute_energy = staticmethod(Fbank.compute_energy)
    # Older versions of lhotse lack this one.
    scale = staticmethod(getattr(Fbank, "scale", None))  # type: ignore[arg-type]


# A faster copy of lhotse's own extractor


class _KernelLayer:
    """A mixin for the torch layer inside Fbank or Mfcc, which gives its frames to featkit's kernel.

    lhotse's dither and edges are not Kaldi's, so they are applied here. Its noise goes on the
    samples and not on each frame, and with an odd shift its first frame may start a sample later.
    """

    wav2win: Any  # lhotse's layer that cuts frames
    kernel: torch.nn.Module

    def forward(self, x: torch.Tensor) -> Any:
        framing = self.wav2win
        length, shift = framing._length, framing._shift
        if not shift <= length <= x.shape[-1]:  # lhotse has special edges for these cases.
            return super().forward(x)  # type: ignore[misc]
        if framing.dither:
            x = x + framing.dither * torch.randn(x.shape, device=x.device)
        return self.kernel(x if framing.snip_edges else _mirror_ends(x, length, shift))


class LogMelLayer(_KernelLayer, Wav2LogFilterBank):  # type: ignore[misc]
    """The layer of an adapted Fbank."""


class MfccLayer(_KernelLayer, Wav2MFCC):  # type: ignore[misc]
    """The layer of an adapted Mfcc."""


def _mirror_ends(batch: torch.Tensor, length: int, shift: int) -> torch.Tensor:
    """Extend the clips by their mirror images, so that they hold one whole frame for each shift."""
    samples = batch.shape[1]
    frames = (samples + shift // 2) // shift
    before = (length - shift) // 2
    after = max(0, (frames - 1) * shift + length - before - samples)
    return torch.cat([batch[:, :before].flip(1), batch, batch[:, samples - after :].flip(1)], 1)


def _faster_copy(extractor: Any) -> Any:
    """Copy an Fbank or an Mfcc, and change the class of the layer inside it."""
    copied = copy.deepcopy(extractor)
    # If it is adapted already, start afresh. An old pickle has featkit's module as its layer.
    if isinstance(copied.extractor, _KernelLayer | FrontEndModule):
        copied = type(copied)(copied.config)
    layer = copied.extractor.cpu()
    signal = probe_signal(copied.config.sampling_rate)
    expected = _probe_layer(layer, signal)
    layer.__class__ = MfccLayer if isinstance(copied, Mfcc) else LogMelLayer
    layer.kernel = _front_end_like(copied).module()
    if not features_agree(_probe_layer(layer, signal), expected):
        raise mismatch_error(extractor)
    layer.to(copied.device)
    return copied


def _probe_layer(layer: torch.nn.Module, signal: Array) -> Array:
    """Every call draws the same dither, and leaves the caller's generator as it was."""
    with torch.random.fork_rng([]), torch.no_grad():
        return np.asarray(layer(torch.from_numpy(signal)[None]))


def _front_end_like(extractor: Any) -> FrontEnd:
    """The front end for an Fbank's or an Mfcc's frames, once `_KernelLayer` has prepared them."""
    config = ConfigSection(type(extractor).__name__, extractor.config.to_dict())
    config.require(use_energy=False, norm_filters=False, torchaudio_compatible_mel_scale=True)
    rate = config.number("sampling_rate", 0)
    options = {name: config.take(name) for name in _SAME_NAMES}
    options |= {
        "snip_edges": True,
        "dither": 0,
        "sample_frequency": rate,
        "sample_scale": 1,  # Naming the scale lets samples of any size through, as lhotse does.
        "win_length": int(config.number("frame_length", 0) * rate),
        "hop_length": int(config.number("frame_shift", 0) * rate),
        "preemphasis_coefficient": config.take("preemph_coeff"),
        "num_mel_bins": config.take("num_filters"),
        "periodic_window": options["window_type"] == "blackman",  # Kaldi's is symmetric.
    }
    is_mfcc = isinstance(extractor, Mfcc)
    if is_mfcc:
        config.require(use_fft_mag=False)
        options |= {name: config.take(name) for name in ("num_ceps", "cepstral_lifter")}
    else:
        options["use_power"] = not config.take("use_fft_mag")
    config.finish("dither", "snip_edges", "device", "energy_floor", "raw_energy")
    return FrontEnd("lhotse", features="mfcc" if is_mfcc else "fbank", **options)
