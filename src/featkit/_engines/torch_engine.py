"""Many clips in one buffer, with no padding, and what an engine does with them."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from featkit._engines import dither, linear_prediction
from featkit._frontend.options import INT16_SCALE
from featkit._frontend.plan import SpectralPlan
from featkit._rows import Array


class PieceColumn(IntEnum):
    """The int64 columns of the table with a row for each clip, or each chunk of a long one.

    A chunk is addressed as if its whole clip were there, so its origins may be negative.
    """

    SAMPLE_ORIGIN = 0  # where the clip's sample 0 is in the buffer
    COUNT = 1  # samples in the whole clip, at whose ends it is mirrored; at least 1
    ROW_ORIGIN = 2  # the row of the clip's frame 0
    SEED = 3


class RaggedBatch(NamedTuple):
    samples: Tensor  # int16, or float32 with full scale at ±1; at the plan's working rate
    pieces: Tensor
    owners: Tensor  # int64: for each row of the result, its piece

    @classmethod
    def of_rows(cls, samples: Tensor, counts: Tensor, seeds: Tensor, frames: int) -> "RaggedBatch":
        """From a padded batch, with `frames` rows for every clip."""
        clips = torch.arange(len(samples), device=samples.device)
        columns = clips * samples.shape[1], counts.clamp(min=1), clips * frames, seeds
        owners = clips[:, None].expand(-1, frames).reshape(-1).contiguous()
        return cls(samples.reshape(-1).contiguous(), torch.stack(columns, dim=1), owners)


def scale_of(samples: Tensor, plan: SpectralPlan) -> float:
    """What brings the samples to the scale that the options ask for."""
    return plan.options.sample_scale / (1 if samples.is_floating_point() else INT16_SCALE)


class TensorEngine(Protocol):
    name: str

    def __call__(self, batch: RaggedBatch) -> Tensor:
        """Queue the work on the current stream, and return without waiting for it."""


# MERGED: Features through torch's FFT, for every option and on any device. It is differentiable.


_BLOCK_SAMPLES = 2**23  # in the frames that are worked on at once; each takes about 50 bytes
# cuFFT makes and keeps a plan for each number of frames, which takes far longer than running it,
# and plans may round differently. So every FFT gets the frames of this many samples, or padding.
_FFT_SAMPLES, _FFT_SAMPLES_ON_CPU = 2**20, 2**16


def _total(values: Tensor) -> Tensor:
    """The sum over the last axis, by halves.

    torch's own sums and matrix products choose their order by the size of the batch, which would
    show in the last bits, and a product may run in TF32, which is too coarse for quiet bins.
    """
    width = 1 << ((count := int(values.shape[-1])) - 1).bit_length()
    values = pad(values, (0, width - count))
    while width := width // 2:
        values = values[..., :width] + values[..., width:]
    return values[..., 0]


class ConstantTensors(torch.nn.Module):
    """Constants that go with a model to its device, but are not saved or cast with its weights."""

    def __init__(self, device: torch.device, **tables: Array) -> None:
        super().__init__()
        for name, table in tables.items():
            # In C's order: torch.export.save does not vouch for any other on a GPU.
            exact = table.astype(np.float32 if table.dtype.kind == "f" else table.dtype, "C")
            self.register_buffer(name, torch.tensor(exact, device=device), persistent=False)

    def __getitem__(self, name: str) -> Tensor:
        table: Tensor = getattr(self, name)
        return table

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name, table in list(self.named_buffers()):
            setattr(self, name, table.to(fn(table).device))
        return self


class TorchEngine:
    name = "torch"

    def __init__(self, plan: SpectralPlan, device: torch.device) -> None:
        self._plan = plan
        at_once = _FFT_SAMPLES_ON_CPU if device.type == "cpu" else _FFT_SAMPLES
        self._fft_frames = max(1, at_once // plan.fft_length)
        taps = max([1, *(len(filter.weights) for filter in plan.filters)])
        bins = np.zeros((len(plan.filters), taps), np.int64)
        weights = np.zeros(bins.shape, np.float32)
        for row, (first, own) in enumerate(plan.filters):
            bins[row, : len(own)] = first + np.arange(len(own))
            weights[row, : len(own)] = own
        tables: dict[str, Array] = {"bins": bins, "weights": weights, "window": plan.window}
        tables |= {} if plan.dct is None else {"dct": plan.dct.T}
        self.tables = ConstantTensors(device, steps=np.arange(plan.length), **tables)

    def __call__(self, batch: RaggedBatch) -> Tensor:
        step = max(1, _BLOCK_SAMPLES // self._plan.fft_length // self._fft_frames)
        step *= self._fft_frames
        starts = range(0, len(batch.owners), step)
        blocks = [self._block(batch, start, start + step) for start in starts]
        return torch.cat(blocks) if len(blocks) > 1 else blocks[0]

    def _block(self, batch: RaggedBatch, first_row: int, stop_row: int) -> Tensor:
        owners = batch.owners[first_row:stop_row]
        origin, count, row_origin, seed = batch.pieces[owners].T[..., None].unbind()
        rows = torch.arange(first_row, first_row + len(owners), device=owners.device)
        place = count, rows[:, None] - row_origin, seed
        frames = self._frames(lambda at: batch.samples[origin + at], *place)
        return self._features(frames, self._tiled_fft)

    def _fft(self, frames: Tensor) -> Tensor:
        return torch.view_as_real(torch.fft.rfft(frames, n=self._plan.fft_length))

    def _tiled_fft(self, frames: Tensor) -> Tensor:
        (count, length), tile = frames.shape, self._fft_frames
        padded = pad(frames, (0, self._plan.fft_length - length, 0, -count % tile))
        return torch.cat([self._fft(part) for part in padded.split(tile)])[:count]

    def of_padded(self, samples: Tensor, counts: Tensor, seeds: Tensor, frames: int) -> Tensor:
        """(clips, frames, columns), for a graph whose sizes stay free.

        So there is no loop, and indices in place of `view`, whose conditions torch.export cannot
        prove. That goes for the one inside an FFT of more than two axes too.
        """
        clips, device = samples.shape[0], samples.device
        rows = torch.arange(clips * frames, device=device)[:, None]
        clip = rows // frames
        place = counts.clamp(min=1)[clip], rows - clip * frames, seeds[clip]
        features = self._features(self._frames(lambda at: samples[clip, at], *place), self._fft)
        firsts = torch.arange(clips, device=device)[:, None] * frames
        return features[firsts + torch.arange(frames, device=device)]

    def _frames(
        self, read: Callable[[Tensor], Tensor], count: Tensor, number: Tensor, seed: Tensor
    ) -> Tensor:
        plan = self._plan
        wanted = index = plan.first_sample + number * plan.shift + self.tables["steps"]
        # With Kaldi's snipped edges, only the rows that pad a batch go beyond.
        if plan.edges == "zeros" or (plan.options.snip_edges and plan.options.framing == "kaldi"):
            index = torch.minimum(index.clamp(min=0), count - 1)
        else:
            turn = 2 * count - (1 if plan.edges == "mirror" else 2)
            index = index % (turn + 1 if plan.edges == "mirror" else turn.clamp(min=1))
            index = torch.minimum(index, turn - index)
        frames = (raw := read(index)).float() * scale_of(raw, plan)
        if plan.edges == "zeros":
            frames = frames.masked_fill(index != wanted, 0)
        if plan.options.dither:
            frames = frames + plan.options.dither * self._noise(seed, number)
        return frames

    def _noise(self, seed: Tensor, number: Tensor) -> Tensor:
        state = dither.frame_state(seed.int(), (seed >> 32).int(), number.int())
        pair = self.tables["steps"][: (self._plan.length + 1) // 2].int()
        radius, angle, sign = dither.draw(state, pair)
        radius = torch.sqrt(-2 * torch.log((radius.float() + 0.5) * dither.RADIUS_STEP))
        radius = torch.where(sign < 0, -radius, radius)
        angle = (angle.float() - 1023.5) * dither.ANGLE_STEP
        pairs = torch.stack([radius * torch.cos(angle), radius * torch.sin(angle)], dim=-1)
        return pairs.flatten(-2)[..., : self._plan.length]

    def _features(self, frames: Tensor, fft: Callable[[Tensor], Tensor]) -> Tensor:
        plan, options = self._plan, self._plan.options
        if options.remove_dc_offset:
            # A tensor as divisor: a number would become a reciprocal, and leave a constant signal
            # a rounding error above Kaldi's floor.
            frames = frames - (_total(frames) / frames.new_full((1,), plan.length))[..., None]
        emphasised = frames
        if plan.preemphasis:
            previous = torch.cat([frames[..., :1], frames[..., :-1]], dim=-1)
            # Neighbours cancel before they are rounded, which keeps the lowest bins exact.
            emphasised = (frames - previous) + (1 - plan.preemphasis) * previous
        windowed = emphasised * self.tables["window"]
        parts = fft(windowed)
        if not plan.filters:
            ends = [parts[..., 0, :1], parts[..., -1, :1]]
            return torch.cat([*ends, parts[..., 1:-1, :].flatten(-2)], dim=-1)
        parts = parts.square()
        power = parts[..., 0] + parts[..., 1] + options.power_offset
        if not options.use_power:
            power = power.clamp(min=1e-37).sqrt()  # At zero the gradient would be infinite.
        mel = _total(power[..., self.tables["bins"]] * self.tables["weights"])
        if log := plan.log:
            mel = (mel + log.offset).clamp(min=log.floor).log() * log.scale
        column = None
        if plan.dct is not None:
            dct, mel = self.tables["dct"], mel.exp() if plan.gains else mel
            cepstra = mel[..., :1] * dct[0]
            for row in range(1, len(dct)):  # Not a matrix product, for _total's reasons.
                cepstra = cepstra + mel[..., row : row + 1] * dct[row]
            if plan.gains:
                lags = cepstra.unbind(-1)
                cepstra = torch.stack(
                    linear_prediction.cepstra(lags, plan.gains, torch.clamp, torch.log), -1
                )
            column, mel = cepstra[..., :1], cepstra[..., 1:]
        if options.use_energy:
            energy = _total((frames if options.raw_energy else windowed).square())
            column = energy.clamp(min=plan.energy_floor).log()[..., None]
        if column is None:
            return mel
        return torch.cat([mel, column] if options.htk_compat else [column, mel], dim=-1)
