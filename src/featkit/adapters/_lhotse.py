"""lhotse's extractors. Importing this registers the names that their manifests carry."""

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
from featkit._frontend.front_end import FrontEnd
from featkit._frontend.kinds import FbankOptions
from featkit._frontend.models.section import ConfigSection
from featkit._frontend.module import FrontEndModule
from featkit._frontend.resolver import inline_config
from featkit.adapters import _probe

_MOST_TO_FIT = 2  # frames, by which 25 ms every 10 ms fall short of the audio
_SAME = ("round_to_power_of_two", "remove_dc_offset", "window_type", "low_freq", "high_freq")


@dataclasses.dataclass
class Config:
    features: str = "fbank"
    config: str = ""

    def to_dict(self) -> dict[str, str]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, str]) -> Self:
        return cls(**fields)


@register_extractor
class Extractor(FeatureExtractor):  # type: ignore[misc]
    name, config_type = "featkit", Config

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        text = inline_config("lhotse's config", self.config.config)
        self.front = FrontEnd.from_config(text, features=self.config.features)

    @property
    def frame_shift(self) -> float:
        return self.front._pipeline(None).frame_seconds

    def feature_dim(self, sampling_rate: int) -> int:
        return self.front.columns

    def extract(self, samples: Any, sampling_rate: int) -> Any:
        """lhotse works out the number of frames from the duration, and refuses any other."""
        if round(self.frame_shift * sampling_rate, 9) % 1:
            cause = f"lhotse cannot count these frames in audio at {sampling_rate} Hz"
            raise UsageError(cause, f"Use cuts.resample({self.front.sample_rate or 16000}) first.")
        rows = self.front(samples := self._one_channel(samples), sampling_rate, key=self._new_key())
        count = compute_num_frames_from_samples(len(samples), self.frame_shift, sampling_rate)
        if abs(count - len(rows)) > _MOST_TO_FIT:
            cause = (
                f"lhotse expects {count} frames of this cut, and the front end gives {len(rows)}"
            )
            raise UsageError(cause, "Pass snip_edges=False.")
        return rows[:count] if count <= len(rows) else rows[np.arange(count).clip(0, len(rows) - 1)]

    def _new_key(self) -> str:
        """A key seeds the dither and the noise in pitch, and lhotse passes none. So one is drawn
        from torch's generator, which lhotse's own dither uses and its loaders' workers seed."""
        options = self.front._settings.features
        has_pitch = options.name == "pitch" or getattr(options, "with_pitch", False)
        has_noise = has_pitch or getattr(options, "dither", 0)
        return str(int(torch.randint(2**62, (), device="cpu"))) if has_noise else ""

    def _one_channel(self, samples: Any) -> Any:
        if samples.ndim != 2:
            return samples
        if isinstance(channel := self.front._settings.inputs.channel, str):
            return samples.mean(0) if len(samples) > 1 else samples[0]
        if channel >= len(samples):
            raise UsageError(f"a cut of {len(samples)} channels has no channel {channel}")
        return samples[max(channel, 0)]

    def extract_batch(self, samples: Any, sampling_rate: int, lengths: Any = None) -> Any:
        """Each clip without its padding, which would change a step over the utterance."""
        if lengths is not None:
            clips = [
                clip[:length].numpy() for clip, length in zip(samples.cpu(), lengths, strict=True)
            ]
            rows = super().extract_batch(clips, sampling_rate)
            return rows[0] if len(clips) == 1 else rows
        if isinstance(samples, torch.Tensor) and samples.ndim == 1:
            return self.extract(samples, sampling_rate)
        return super().extract_batch(samples, sampling_rate)


@register_extractor
class LogMelExtractor(Extractor):
    """Natural logarithms of power, which lhotse can mix without the audio."""

    name = "featkit-fbank"
    mix, compute_energy = staticmethod(Fbank.mix), staticmethod(Fbank.compute_energy)
    scale = staticmethod(getattr(Fbank, "scale", None))  # type: ignore[arg-type]


class _Layer:
    """The layer inside lhotse's Fbank or Mfcc, with featkit's kernel for the frames.

    Its dither and its edges are not Kaldi's, so they are applied here. The noise goes on the
    samples and not on each frame, and with an odd shift the first frame may start a sample later.
    """

    wav2win: Any  # lhotse's framing
    kernel: torch.nn.Module

    def forward(self, x: torch.Tensor) -> Any:
        framing = self.wav2win
        length, shift = framing._length, framing._shift
        if not shift <= length <= x.shape[-1]:  # lhotse has edges of its own for these.
            return super().forward(x)  # type: ignore[misc]
        if framing.dither:
            x = x + framing.dither * torch.randn(x.shape, device=x.device)
        return self.kernel(x if framing.snip_edges else _mirrored(x, length, shift))


class LogMelLayer(_Layer, Wav2LogFilterBank):  # type: ignore[misc]
    pass


class MfccLayer(_Layer, Wav2MFCC):  # type: ignore[misc]
    pass


def _mirrored(batch: torch.Tensor, length: int, shift: int) -> torch.Tensor:
    """With the ends mirrored so far that a whole frame fits for each shift, to the nearest."""
    count = batch.shape[1]
    frames, before = (count + shift // 2) // shift, (length - shift) // 2
    after = max(0, (frames - 1) * shift + length - before - count)
    return torch.cat([batch[:, :before].flip(1), batch, batch[:, count - after :].flip(1)], 1)


def _faster_copy(extractor: Any) -> Any:
    ours = copy.deepcopy(extractor)
    if isinstance(ours.extractor, _Layer | FrontEndModule):  # The second is from an old pickle.
        ours = type(ours)(ours.config)
    layer = ours.extractor.cpu()
    noise = torch.from_numpy(_probe.signal(ours.config.sampling_rate))[None]
    with torch.random.fork_rng([]), torch.no_grad():  # Both draw the same dither, unnoticed.
        expected = layer(noise)
    layer.__class__ = MfccLayer if isinstance(ours, Mfcc) else LogMelLayer
    layer.kernel = _front_end_of(ours).module()
    with torch.random.fork_rng([]), torch.no_grad():
        if not _probe.agree(layer(noise), expected):
            raise _probe.unknown(extractor)
    layer.to(ours.device)
    return ours


def adapted(front: Any) -> Any:
    if type(front) in (Fbank, Mfcc):
        with _probe.adapting():
            return _faster_copy(front)
    if not isinstance(front, FrontEnd):
        kind = type(front).__name__
        raise UsageError(f"for_lhotse takes a featkit.FrontEnd, an Fbank or an Mfcc, not a {kind}")
    options, pipeline = front._settings.features, front._pipeline(None)
    if options.pad_to:
        raise UsageError("lhotse's features must last as long as their audio", "Pass pad_to=0.")
    for link in filter(lambda link: link.table, pipeline.links):
        cause = f"{link.name} looks up each utterance's key, and lhotse gives an extractor none"
        raise UsageError(cause, "Give the step one matrix for all, or drop it.")
    is_mel = isinstance(options, FbankOptions) and options.use_power and not options.use_energy
    is_own = not (pipeline.after or pipeline.links or getattr(options, "with_pitch", False))
    can_mix = is_mel and is_own and (log := pipeline.plan.log) and log.scale == 1
    return (LogMelExtractor if can_mix else Extractor)(Config(options.name, front.config()))


def _front_end_of(extractor: Any) -> FrontEnd:
    config = ConfigSection(type(extractor).__name__, extractor.config.to_dict())
    config.only(use_energy=False, norm_filters=False, torchaudio_compatible_mel_scale=True)
    options = {name: config.take(name) for name in _SAME} | {
        "snip_edges": True,  # `_Layer` has seen to the edges, and to the dither.
        "dither": 0,
        "sample_frequency": (rate := config.number("sampling_rate", 0)),
        "win_length": int(config.number("frame_length", 0) * rate),
        "hop_length": int(config.number("frame_shift", 0) * rate),
        "preemphasis_coefficient": config.take("preemph_coeff"),
        "num_mel_bins": config.take("num_filters"),
    }
    options["periodic_window"] = options["window_type"] == "blackman"  # Kaldi's is symmetric.
    if is_mfcc := isinstance(extractor, Mfcc):
        config.only(use_fft_mag=False)
        options |= {name: config.take(name) for name in ("num_ceps", "cepstral_lifter")}
    else:
        options["use_power"] = not config.take("use_fft_mag")
    config.finish("dither", "snip_edges", "device", "energy_floor", "raw_energy")
    # A scale that is named lets samples of any size through, as lhotse does.
    return FrontEnd("lhotse", features="mfcc" if is_mfcc else "fbank", sample_scale=1, **options)
