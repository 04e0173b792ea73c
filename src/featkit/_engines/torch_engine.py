"""The torch engine: any plan through torch's own operations, on any device and with gradients.

This module also defines the batch that it and the Triton engine take. A `RaggedBatch` holds many
utterances in one buffer with no padding, and a table that says where each one is.

A row's bits do not depend on the batch that it is in. That rules out torch's sums and matrix
products, and FFTs over a varying number of frames: see `_sum_by_halves` and `_FFT_SAMPLES`.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from featkit._engines import dither
from featkit._engines.constants import INT16_SCALE
from featkit._engines.linear_prediction import lpc_cepstra
from featkit._engines.plan import Plan
from featkit._rows import Array

# The frames that are worked on at once have this many samples. Each takes about 50 bytes.
_BLOCK_SAMPLES = 2**23
# cuFFT makes and keeps a plan for each number of frames, which takes far longer than running it,
# and plans may round differently. So every FFT gets the frames of this many samples, or padding.
_FFT_SAMPLES = 2**20
_FFT_SAMPLES_ON_CPU = 2**16


class PieceColumn(IntEnum):
    """The int64 columns of a batch's table, which has a row for each utterance or piece of one.

    A piece is addressed as if its whole utterance were there, so its origins may be negative.
    """

    SAMPLE_ORIGIN = 0  # where the utterance's sample 0 is in the buffer
    COUNT = 1  # samples in the whole utterance, at whose ends it is extended; at least 1
    ROW_ORIGIN = 2  # the row of the result for the utterance's frame 0
    SEED = 3


class RaggedBatch(NamedTuple):
    """Utterances that share a plan, on one device."""

    samples: Tensor  # one axis; int16, or float32 with full scale at ±1; at the plan's rate
    pieces: Tensor  # (pieces, PieceColumn)
    owners: Tensor  # int64: for each row of the result, the number of its piece

    @classmethod
    def from_padded(cls, samples: Tensor, counts: Tensor, seeds: Tensor, frames: int) -> Self:
        """From (clips, samples), with `frames` rows of the result for every clip."""
        clips = torch.arange(len(samples), device=samples.device)
        columns = clips * samples.shape[1], counts.clamp(min=1), clips * frames, seeds
        owners = clips[:, None].expand(-1, frames).reshape(-1).contiguous()
        return cls(samples.reshape(-1).contiguous(), torch.stack(columns, dim=1), owners)


class TensorEngine(Protocol):
    """An engine for one plan on one torch device."""

    name: str

    def __call__(self, batch: RaggedBatch) -> Tensor:
        """Queue the work on the current stream, and return its rows without waiting for them."""


def sample_factor(samples: Tensor, plan: Plan) -> float:
    """The factor that brings these samples to the plan's scale."""
    return plan.sample_scale / (1 if samples.is_floating_point() else INT16_SCALE)


class ConstantTensors(torch.nn.Module):
    """Constants that go with a model to its device, but are not saved or cast with its weights."""

    def __init__(self, device: torch.device, **tables: Array) -> None:
        super().__init__()
        for name, table in tables.items():
            # In C's order: torch.export.save does not vouch for any other on a GPU.
            values = table.astype(np.float32 if table.dtype.kind == "f" else table.dtype, "C")
            self.register_buffer(name, torch.tensor(values, device=device), persistent=False)

    def __getitem__(self, name: str) -> Tensor:
        table: Tensor = getattr(self, name)
        return table

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch calls this for `.to()`, `.half()` and the like. Only the device is taken."""
        for name, table in list(self.named_buffers()):
            setattr(self, name, table.to(fn(table).device))
        return self


class TorchEngine:
    """A `TensorEngine`. For the inside of an exported or compiled model, see `of_padded`."""

    name = "torch"

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        fft_samples = _FFT_SAMPLES_ON_CPU if device.type == "cpu" else _FFT_SAMPLES
        self._frames_per_fft = max(1, fft_samples // plan.fft_length)

        # Each filter's bins and weights, padded to the widest filter.
        taps = max([1, *(len(weights) for _, weights in plan.filters)])
        bins = np.zeros((len(plan.filters), taps), np.int64)
        padded_weights = np.zeros(bins.shape, np.float32)
        for row, (first_bin, weights) in enumerate(plan.filters):
            bins[row, : len(weights)] = first_bin + np.arange(len(weights))
            padded_weights[row, : len(weights)] = weights
        tables: dict[str, Array] = {
            "steps": np.arange(plan.length),  # of each sample from the start of its frame
            "bins": bins,
            "weights": padded_weights,
            "window": plan.window,
        }
        if plan.dct is not None:
            tables["dct"] = plan.dct.T
        self.tables = ConstantTensors(device, **tables)

    def __call__(self, batch: RaggedBatch) -> Tensor:
        ffts_per_block = max(1, _BLOCK_SAMPLES // self._plan.fft_length // self._frames_per_fft)
        block_rows = ffts_per_block * self._frames_per_fft
        starts = range(0, len(batch.owners), block_rows)
        blocks = [self._block(batch, start, start + block_rows) for start in starts]
        return torch.cat(blocks) if len(blocks) > 1 else blocks[0]

    def _block(self, batch: RaggedBatch, first_row: int, stop_row: int) -> Tensor:
        owners = batch.owners[first_row:stop_row]
        sample_origin, count, row_origin, seed = batch.pieces[owners].T[..., None].unbind()
        rows = torch.arange(first_row, first_row + len(owners), device=owners.device)
        frame_number = rows[:, None] - row_origin
        frames = self._cut_frames(
            lambda index: batch.samples[sample_origin + index], count, frame_number, seed
        )
        return self._features(frames, self._fft_in_equal_parts)

    def of_padded(self, samples: Tensor, counts: Tensor, seeds: Tensor, frames: int) -> Tensor:
        """From (clips, samples) to (clips, frames, columns), in a graph whose sizes stay free.

        So there is no loop, and there are indices in place of `view`, whose conditions
        torch.export cannot prove. That goes for the view inside an FFT of more than two axes too.
        """
        clips, device = samples.shape[0], samples.device
        rows = torch.arange(clips * frames, device=device)[:, None]
        clip = rows // frames
        count = counts.clamp(min=1)[clip]
        frame_number = rows - clip * frames
        cut = self._cut_frames(lambda index: samples[clip, index], count, frame_number, seeds[clip])
        features = self._features(cut, self._fft)
        first_rows = torch.arange(clips, device=device)[:, None] * frames
        return features[first_rows + torch.arange(frames, device=device)]

    def _cut_frames(
        self, read: Callable[[Tensor], Tensor], count: Tensor, frame_number: Tensor, seed: Tensor
    ) -> Tensor:
        """The scaled and dithered frames, as (rows, length).

        `count`, `frame_number` and `seed` are (rows, 1). `read` takes indices into the utterance of
        each row, and gives those samples.
        """
        plan = self._plan
        wanted = plan.first_sample + frame_number * plan.shift + self.tables["steps"]
        # With Kaldi's snipped edges, only the rows that pad a batch go beyond the end.
        if plan.edges == "zeros" or plan.snips_edges:
            index = torch.minimum(wanted.clamp(min=0), count - 1)
        else:
            # The index of a sample and that of its image beyond the end add up to `turn`.
            turn = 2 * count - (1 if plan.edges == "mirror" else 2)
            period = turn + 1 if plan.edges == "mirror" else turn.clamp(min=1)
            phase = wanted % period
            index = torch.minimum(phase, turn - phase)
        stored = read(index)
        frames = stored.float() * sample_factor(stored, plan)
        if plan.edges == "zeros":
            frames = frames.masked_fill(index != wanted, 0)
        if plan.dither:
            frames = frames + plan.dither * self._noise(seed, frame_number)
        return frames

    def _noise(self, seed: Tensor, frame_number: Tensor) -> Tensor:
        """The noise that `dither` defines."""
        state = dither.frame_state(seed.int(), (seed >> 32).int(), frame_number.int())
        pair = self.tables["steps"][: (self._plan.length + 1) // 2].int()
        radius, angle, sign = dither.draw(state, pair)
        radius = torch.sqrt(-2 * torch.log((radius.float() + 0.5) * dither.RADIUS_STEP))
        radius = torch.where(sign < 0, -radius, radius)
        angle = (angle.float() - dither.ANGLE_CENTRE) * dither.ANGLE_STEP
        pairs = torch.stack([radius * torch.cos(angle), radius * torch.sin(angle)], dim=-1)
        return pairs.flatten(-2)[..., : self._plan.length]

    def _fft(self, frames: Tensor) -> Tensor:
        """(rows, bins, 2), with the real and the imaginary parts."""
        return torch.view_as_real(torch.fft.rfft(frames, n=self._plan.fft_length))

    def _fft_in_equal_parts(self, frames: Tensor) -> Tensor:
        count, length = frames.shape
        padded = pad(frames, (0, self._plan.fft_length - length, 0, -count % self._frames_per_fft))
        return torch.cat([self._fft(part) for part in padded.split(self._frames_per_fft)])[:count]

    def _features(self, frames: Tensor, fft: Callable[[Tensor], Tensor]) -> Tensor:
        """From frames to rows of the result."""
        plan = self._plan
        if plan.remove_dc_offset:
            # A tensor as divisor: a number would become a reciprocal, and leave a constant signal
            # a rounding error above Kaldi's floor.
            mean = _sum_by_halves(frames) / frames.new_full((1,), plan.length)
            frames = frames - mean[..., None]
        emphasised = frames
        if plan.preemphasis:
            previous = torch.cat([frames[..., :1], frames[..., :-1]], dim=-1)
            # Neighbours cancel before they are rounded, which keeps the lowest bins exact.
            emphasised = (frames - previous) + (1 - plan.preemphasis) * previous
        windowed = emphasised * self.tables["window"]
        spectrum = fft(windowed)
        if not plan.filters:  # Kaldi's order: the two real values, then the complex ones.
            real_values = [spectrum[..., 0, :1], spectrum[..., -1, :1]]
            return torch.cat([*real_values, spectrum[..., 1:-1, :].flatten(-2)], dim=-1)

        values = self._mel_bins(spectrum)
        column_apart = None
        if plan.dct is not None:
            cepstra = self._cepstra(values)
            column_apart, values = cepstra[..., :1], cepstra[..., 1:]
        if plan.use_energy:
            energy = _sum_by_halves((frames if plan.raw_energy else windowed).square())
            column_apart = energy.clamp(min=plan.energy_floor).log()[..., None]
        if column_apart is None:
            return values
        parts = [values, column_apart] if plan.energy_last else [column_apart, values]
        return torch.cat(parts, dim=-1)

    def _mel_bins(self, spectrum: Tensor) -> Tensor:
        plan = self._plan
        squares = spectrum.square()
        power = squares[..., 0] + squares[..., 1] + plan.power_offset
        if not plan.use_power:
            power = power.clamp(min=1e-37).sqrt()  # At zero the gradient would be infinite.
        mel = _sum_by_halves(power[..., self.tables["bins"]] * self.tables["weights"])
        if plan.log:
            mel = (mel + plan.log.offset).clamp(min=plan.log.floor).log() * plan.log.scale
        return mel

    def _cepstra(self, mel: Tensor) -> Tensor:
        gains, dct = self._plan.gains, self.tables["dct"]
        if gains:
            mel = mel.exp()
        cepstra = mel[..., :1] * dct[0]
        for row in range(1, len(dct)):  # No matrix product, for the reasons in _sum_by_halves.
            cepstra = cepstra + mel[..., row : row + 1] * dct[row]
        if gains:
            autocorrelation = cepstra.unbind(-1)
            cepstra = torch.stack(lpc_cepstra(autocorrelation, gains, torch.clamp, torch.log), -1)
        return cepstra


def _sum_by_halves(values: Tensor) -> Tensor:
    """The sum over the last axis, in a fixed order.

    torch's own sums and matrix products choose their order by the size of the batch, which would
    show in the last bits, and a product may run in TF32, which is too coarse for quiet bins.
    """
    count = int(values.shape[-1])
    width = 1 << (count - 1).bit_length()
    values = pad(values, (0, width - count))
    while width > 1:
        width //= 2
        values = values[..., :width] + values[..., width:]
    return values[..., 0]
