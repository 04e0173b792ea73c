"""`torchaudio.compliance.kaldi`, an utterance at a time: the reference and the baseline."""

import dataclasses
import functools
import threading
from collections.abc import Sequence

import numpy as np
import torch

from featkit._engines.cuda.self_check import failed_check, first_line, self_check
from featkit._engines.cuda.staging import blaming_device, describe
from featkit._engines.dither import utterance_seed
from featkit._engines.plan import compute_batch
from featkit._errors import DataError, UsageError, missing_extra_message
from featkit._frontend.kinds import FbankOptions, FeatureOptions, MfccOptions
from featkit._frontend.options import INT16_SCALE, LogOptions, ModelFrameOptions
from featkit._frontend.plan import EngineInput, FeatureMatrix, SpectralPlan, make_plan
from featkit._jit.arena import Arena
from featkit._options.declare import as_flag

# The options that torchaudio takes under the same name and with the same meaning.
_SHARED = (
    *("blackman_coeff", "dither", "high_freq", "htk_compat", "low_freq"),
    *("num_mel_bins", "preemphasis_coefficient", "raw_energy", "remove_dc_offset", "snip_edges"),
    *("round_to_power_of_two", "use_energy", "use_log_fbank", "use_power", "window_type"),
    *("vtln_high", "vtln_low", "vtln_warp", "num_ceps", "cepstral_lifter"),
)
_LACKING = ("mel_scale", "mel_norm", *ModelFrameOptions.fields(), *LogOptions.fields())


class TorchaudioBackend:
    name = "torchaudio"
    batch_bytes = 2**21
    takes_excerpts = False

    def __init__(self, device: torch.device, options: FeatureOptions) -> None:
        try:
            from torchaudio.compliance import kaldi
        except (ImportError, OSError) as error:
            raise UsageError(
                missing_extra_message(f"torchaudio ({first_line(error)})", "torch")
            ) from error
        hint = "Use another --backend."
        if not isinstance(options, FbankOptions | MfccOptions):
            raise UsageError(f"the torchaudio back end has no {options.name}", hint)
        if options.window_type == "sine":
            raise UsageError("torchaudio has no --window-type=sine", hint)
        if options.num_mel_bins < 4:
            raise UsageError("torchaudio has no --num-mel-bins below 4", hint)
        for name in _LACKING:
            if getattr(options, name) != options.fields()[name].default:
                raise UsageError(
                    f"torchaudio computes only Kaldi's features: no {as_flag(name)}", hint
                )
        self._compute, self._device = getattr(kaldi, options.name), device
        self.device = describe(device)
        self._lock = threading.Lock()  # Its dither comes from torch's one generator.
        self._check = functools.lru_cache(maxsize=256)(self._check_now)

    def new_arena(self) -> Arena:
        return Arena()

    def compute(self, clips: Sequence[EngineInput], arena: Arena) -> list[FeatureMatrix]:
        with self._lock, blaming_device(self._device):
            return compute_batch(clips, arena, self._fill)

    def _fill(self, clips: Sequence[EngineInput], rows: FeatureMatrix) -> None:
        self._check(clips[0].plan)
        np.concatenate([self._features(clip) for clip in clips], out=rows)

    def _check_now(self, plan: SpectralPlan) -> None:
        plan = make_plan(dataclasses.replace(plan.options, dither=0), plan.rate)
        problem = self_check(
            plan, torch.int16, lambda clips: np.concatenate([self._features(c) for c in clips])
        )
        if problem:
            raise failed_check(self.name, self._device, problem)

    def _features(self, clip: EngineInput) -> FeatureMatrix:
        plan, options = clip.plan, clip.plan.options
        if len(clip.samples) < plan.length:
            cause = f"{clip.key} is shorter than a frame, which torchaudio cannot mirror"
            raise DataError(cause, "Use another --backend.")
        scale = options.sample_scale / (INT16_SCALE if clip.samples.itemsize == 2 else 1)
        waveform = torch.tensor(clip.samples, device=self._device)[None].float() * scale
        arguments = {name: getattr(options, name) for name in options.fields().keys() & _SHARED} | {
            "sample_frequency": plan.rate,
            # Half a sample more, so that it truncates to the sizes that Kaldi would.
            "frame_length": (plan.length + 0.5) * 1000 / plan.rate,
            "frame_shift": (plan.shift + 0.5) * 1000 / plan.rate,
            "energy_floor": plan.energy_floor,
        }
        on_gpu = self._device.type == "cuda"
        with torch.random.fork_rng([self._device] if on_gpu else [], enabled=options.dither > 0):
            if options.dither:
                generators = torch.cuda.default_generators
                generator = generators[self._device.index] if on_gpu else torch.default_generator
                generator.manual_seed(utterance_seed(options.seed, clip.key))
            features: FeatureMatrix = self._compute(waveform, **arguments).cpu().numpy()
        return features
