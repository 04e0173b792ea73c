"""`--backend torchaudio`: `torchaudio.compliance.kaldi`, an utterance at a time.

This back end is the reference for those who trained with torchaudio, and the baseline of the
benchmarks. Unlike featkit's engines it takes Kaldi's options and no plan, so it lives here.
"""

import dataclasses
import functools
import threading
from collections.abc import Sequence

import numpy as np
import torch

from featkit._engines.constants import INT16_SCALE
from featkit._engines.cuda.self_check import self_check, self_check_error, summarise_error
from featkit._engines.cuda.staging import describe_device, reporting_device_errors
from featkit._engines.dither import utterance_seed
from featkit._engines.plan import EngineInput, FeatureMatrix, compute_batch
from featkit._errors import DataError, UsageError, missing_extra_message
from featkit._frontend.kinds import FbankOptions, FeatureOptions, MfccOptions
from featkit._frontend.options import LogOptions, ModelFrameOptions
from featkit._frontend.plan import SpectralPlan, make_plan
from featkit._jit.arena import Arena
from featkit._options.declare import as_flag

# The options that torchaudio takes under the same name and with the same meaning.
_SHARED_OPTIONS = {
    *("blackman_coeff", "dither", "high_freq", "htk_compat", "low_freq"),
    *("num_mel_bins", "preemphasis_coefficient", "raw_energy", "remove_dc_offset", "snip_edges"),
    *("round_to_power_of_two", "use_energy", "use_log_fbank", "use_power", "window_type"),
    *("vtln_high", "vtln_low", "vtln_warp", "num_ceps", "cepstral_lifter"),
}
# The options that torchaudio lacks, which must therefore have their defaults.
_MISSING_OPTIONS = ("mel_scale", "mel_norm", *ModelFrameOptions.fields(), *LogOptions.fields())
_HINT = "Use another --backend."


class TorchaudioBackend:
    """A `Backend` for fbank and MFCC with Kaldi's own options."""

    name = "torchaudio"
    batch_bytes = 2**21
    takes_excerpts = False

    def __init__(self, device: torch.device, options: FeatureOptions) -> None:
        try:
            from torchaudio.compliance import kaldi
        except (ImportError, OSError) as error:
            what = f"torchaudio ({summarise_error(error)})"
            raise UsageError(missing_extra_message(what, "torch")) from error
        _require_supported(options)
        self.device = describe_device(device)
        self._device = device
        self._function = getattr(kaldi, options.name)
        self._lock = threading.Lock()  # torchaudio's dither comes from torch's one generator.
        self._check_once = functools.lru_cache(maxsize=256)(self._check)

    def new_arena(self) -> Arena:
        return Arena()

    def compute(self, inputs: Sequence[EngineInput], arena: Arena) -> list[FeatureMatrix]:
        with self._lock, reporting_device_errors(self._device):
            return compute_batch(inputs, arena, self._fill)

    def _fill(self, inputs: Sequence[EngineInput], rows: FeatureMatrix) -> None:
        self._check_once(inputs[0].plan)
        np.concatenate([self._features(audio) for audio in inputs], out=rows)

    def _check(self, plan: SpectralPlan) -> None:
        """Run the self-check without dither, since torchaudio draws other noise."""
        undithered = make_plan(dataclasses.replace(plan.options, dither=0), plan.rate)

        def compute(inputs: Sequence[EngineInput]) -> FeatureMatrix:
            return np.concatenate([self._features(audio) for audio in inputs])

        if problem := self_check(undithered, torch.int16, compute):
            raise self_check_error(self.name, self._device, problem)

    def _features(self, audio: EngineInput) -> FeatureMatrix:
        plan = audio.plan
        assert isinstance(plan, SpectralPlan)
        if len(audio.samples) < plan.length:
            cause = f"{audio.key} is shorter than a frame, which torchaudio cannot mirror"
            raise DataError(cause, _HINT)
        scale = plan.sample_scale / (INT16_SCALE if audio.samples.itemsize == 2 else 1)
        waveform = torch.tensor(audio.samples, device=self._device)[None].float() * scale
        on_gpu = self._device.type == "cuda"
        with torch.random.fork_rng([self._device] if on_gpu else [], enabled=plan.dither > 0):
            if plan.dither:
                gpu_generators = torch.cuda.default_generators
                generator = (
                    gpu_generators[self._device.index] if on_gpu else torch.default_generator
                )
                generator.manual_seed(utterance_seed(plan.seed, audio.key))
            features: FeatureMatrix = self._function(waveform, **_keywords(plan)).cpu().numpy()
        return features


def _require_supported(options: FeatureOptions) -> None:
    if not isinstance(options, FbankOptions | MfccOptions):
        raise UsageError(f"the torchaudio back end has no {options.name}", _HINT)
    if options.window_type == "sine":
        raise UsageError("torchaudio has no --window-type=sine", _HINT)
    if options.num_mel_bins < 4:
        raise UsageError("torchaudio has no --num-mel-bins below 4", _HINT)
    for name in _MISSING_OPTIONS:
        if getattr(options, name) != options.fields()[name].default:
            cause = f"torchaudio computes only Kaldi's features: no {as_flag(name)}"
            raise UsageError(cause, _HINT)


def _keywords(plan: SpectralPlan) -> dict[str, object]:
    """The keywords of torchaudio's `fbank` or `mfcc`."""
    options = plan.options
    return {
        **{name: getattr(options, name) for name in options.fields().keys() & _SHARED_OPTIONS},
        "sample_frequency": plan.rate,
        # Half a sample more, so that torchaudio truncates to the sizes that Kaldi would.
        "frame_length": (plan.length + 0.5) * 1000 / plan.rate,
        "frame_shift": (plan.shift + 0.5) * 1000 / plan.rate,
        "energy_floor": plan.energy_floor,
    }
