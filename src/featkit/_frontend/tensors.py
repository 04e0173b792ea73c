"""Run a front end on a padded batch of tensors, on the batch's own device.

Nothing here waits for the device or reads a value from it. No shape depends on a value, and no
branch on a length, so the same code can be exported and compiled inside a model.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from featkit._engines.constants import INT16_SCALE
from featkit._engines.cuda.self_check import CheckedEngines
from featkit._engines.dither import utterance_seed
from featkit._engines.plan import EngineInput, FeatureMatrix
from featkit._engines.torch_engine import ConstantTensors, RaggedBatch, TensorEngine
from featkit._errors import UsageError
from featkit._frontend.pipeline import Pipeline, pitch_unsupported_error
from featkit._frontend.steps.base import Padded, fill_padding

# From samples, their lengths, their seeds and a number of frames to (clips, frames, columns).
PaddedEngine = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class TensorSteps:
    """The torch forms of a pipeline's steps, around an engine that the caller gives.

    `tables` holds the constants of all steps. A torch module must register it, so that they move
    with the model.
    """

    def __init__(self, pipeline: Pipeline, device: torch.device) -> None:
        self._plan = pipeline.plan
        if self._plan.options.with_pitch:
            raise pitch_unsupported_error()
        for parsed in pipeline.then_steps:
            if not parsed.step.has_torch_form:
                raise UsageError(
                    f"this {parsed.name} depends on an utterance's key, or its frames on their "
                    "values, so it does not run in a graph, or on a tensor on a GPU or with a "
                    "gradient",
                    "Call the front end on arrays.",
                )
        then_steps = [parsed.step for parsed in pipeline.then_steps]
        self._steps = [*pipeline.sample_steps, *pipeline.frame_steps, *then_steps]
        self._sample_step_count = len(pipeline.sample_steps)

        constants = [step.torch_constants() for step in self._steps]
        self._constant_names = [list(arrays) for arrays in constants]
        numbered = {
            f"{name}{number}": array
            for number, arrays in enumerate(constants)
            for name, array in arrays.items()
        }
        with torch.inference_mode(False):  # Or they could never take part in a backward pass.
            self.tables = ConstantTensors(device, **numbered)

    def __call__(
        self, samples: Tensor, lengths: Tensor | None, seeds: Tensor | None, engine: PaddedEngine
    ) -> Padded:
        """(clips, frames, columns) with zeros after each clip's end, and the frames of each."""
        clips, width = samples.shape
        if samples.is_floating_point() or self._sample_step_count:  # Only engines take int16.
            samples = samples.float() / (1 if samples.is_floating_point() else INT16_SCALE)
        counts = torch.zeros(clips, dtype=torch.int64, device=samples.device) + width
        if lengths is not None:
            lengths = lengths.to(samples.device, torch.int64, non_blocking=not lengths.is_cuda)
            counts = torch.minimum(lengths.clamp(min=0), counts)
        is_empty = counts == 0  # Such a clip has no frames, even if it is padded with silence.

        for number in range(self._sample_step_count):
            samples, counts = self._apply(number, samples, counts)
        frames = self._plan.unclipped_frame_count(counts).clamp(min=0).masked_fill(is_empty, 0)
        most_frames = self._plan.unclipped_frame_count(samples.shape[1])
        features = engine(samples, counts, counts * 0 if seeds is None else seeds, most_frames)
        for number in range(self._sample_step_count, len(self._steps)):
            features, frames = self._apply(number, features, frames)
        return features if lengths is None else fill_padding(features, frames), frames

    def _apply(self, number: int, values: Tensor, lengths: Tensor) -> Padded:
        constants = {name: self.tables[f"{name}{number}"] for name in self._constant_names[number]}
        return self._steps[number].on_tensors(fill_padding(values, lengths), lengths, constants)


_cached_steps = functools.lru_cache(maxsize=64)(TensorSteps)


def padded_features(
    samples: Tensor, lengths: Tensor | None, keys: Sequence[str], pipeline: Pipeline, backend: str
) -> Padded:
    """The features of (clips, samples) outside a graph, by an engine that has passed its check."""
    plan = pipeline.plan
    device = samples.device
    seeds = None
    if plan.dither:
        on_host = torch.tensor([utterance_seed(plan.seed, key) for key in keys], device="cpu")
        seeds = on_host.to(device, non_blocking=True)

    def run_engine(samples: Tensor, counts: Tensor, seeds: Tensor, frames: int) -> Tensor:
        engine = _engines_on(device, backend).get(plan, samples.dtype)
        rows = engine(RaggedBatch.from_padded(samples, counts, seeds, frames))
        return rows.view(len(samples), frames, -1)

    return _cached_steps(pipeline, device)(samples, lengths, seeds, run_engine)


@functools.cache
def _engines_on(device: torch.device, backend: str) -> CheckedEngines:
    def run_probe(engine: TensorEngine, inputs: list[EngineInput]) -> FeatureMatrix:
        samples = torch.tensor(np.array([x.samples for x in inputs]), device=device)
        counts = torch.tensor([len(x.samples) for x in inputs], device=device)
        seeds = torch.tensor([utterance_seed(x.plan.seed, x.key) for x in inputs], device=device)
        batch = RaggedBatch.from_padded(samples, counts, seeds, inputs[0].frames)
        return engine(batch).cpu().numpy()

    return CheckedEngines(device, backend, run_probe)
