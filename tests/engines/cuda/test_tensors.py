import contextlib

import numpy as np
import pytest
import torch

import featkit
from tests.support.backends import device
from tests.support.tolerance import assert_close

LENGTHS = [9000, 16000, 0, 401, 399, 12345]
OPTIONS = [
    {},
    {"snip_edges": False, "dither": 30},
    {"sample_frequency": 11025, "allow_downsample": True, "num_mel_bins": 40},
    {"sample_frequency": 22050, "allow_upsample": True, "snip_edges": False},
]


@pytest.fixture
def batch(voice):
    """Padded with a value that shows if it is ever read."""
    rows = np.full((len(LENGTHS), 16000), 30000, np.int16)
    for row, length in enumerate(LENGTHS):
        rows[row, :length] = voice[500 * row :][:length]
    return rows


@contextlib.contextmanager
def never_waiting():
    """On a GPU, anything that waits for it is an error."""
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32, torch.float64])
def test_a_tensor_gives_a_tensor_on_its_device(voice, place, dtype):
    samples = torch.tensor(voice if dtype is torch.int16 else voice / 32768).to(
        place["device"], dtype
    )
    strided = torch.stack([samples, -samples], dim=1)[:, 0]
    for backend in ("auto", place["backend"]):
        features = featkit.fbank(strided[None], backend=backend, dither=5, key="a")
        assert features.device == samples.device and features.dtype == torch.float32
        assert_close(features.cpu().numpy(), featkit.fbank(voice, dither=5, key="a"))


@pytest.mark.parametrize("options", OPTIONS)
def test_each_row_of_a_batch_equals_its_clip_alone(batch, place, options):
    keys = list("abcdef")
    samples, lengths = (torch.tensor(x, device=place["device"]) for x in (batch, LENGTHS))
    arguments = {"key": keys, "backend": place["backend"], **options}
    featkit.fbank(samples, lengths=lengths, **arguments)  # The self-check does wait, once.
    with never_waiting():
        on_device = featkit.fbank(samples, lengths=lengths, **arguments)
    on_host = featkit.fbank(batch, lengths=LENGTHS, key=keys, **options)
    for features, frames in ([part.cpu().numpy() for part in on_device], on_host):
        for row, length in enumerate(LENGTHS):
            assert not features[row, frames[row] :].any()
            try:
                alone = featkit.fbank(batch[row, :length], key=keys[row], **options)
            except featkit.DataError:
                assert frames[row] == 0
            else:
                assert_close(features[row, : frames[row]], alone)


def test_the_mean_is_each_clips_own(batch, place):
    samples = torch.tensor(batch, device=place["device"])
    ours, _ = featkit.fbank(samples, lengths=LENGTHS, subtract_mean=True, backend=place["backend"])
    alone = featkit.fbank(batch[0, : LENGTHS[0]], subtract_mean=True)
    assert np.abs(ours[0, : len(alone)].cpu().numpy() - alone).mean() < 1e-4
    assert not ours[0, len(alone) :].any() and not ours[2].any()


def test_rows_without_keys_get_different_dither():
    features, _ = featkit.fbank(torch.zeros(2, 800), lengths=[800, 800], dither=1)
    assert (features[0] != features[1]).all()


@pytest.mark.parametrize("options", OPTIONS)
def test_no_value_is_read_on_the_host(options):
    # The meta device has shapes and no values, so any trip to the host raises.
    samples, lengths = torch.empty(3, 16000, device="meta"), torch.empty(3, device="meta").long()
    features, frames = featkit.fbank(samples, lengths=lengths, subtract_mean=True, **options)
    assert features.is_meta and frames.is_meta
    assert features.shape == (3, *featkit.fbank(np.zeros(16000), **options).shape)


@pytest.mark.parametrize("where", ["cpu", "meta"])  # The second is treated as a card is.
def test_batches_of_every_size_share_one_plan_of_the_fft(where, monkeypatch):
    def watched(frames, n):
        layouts.add((frames.shape, frames.stride()))
        return rfft(frames, n=n)

    layouts, rfft = set(), torch.fft.rfft
    monkeypatch.setattr(torch.fft, "rfft", watched)
    for clips, count in [(1, 400), (3, 7000), (2, 50001), (4, 700_000 if where == "meta" else 999)]:
        samples = torch.zeros(clips, count, device=where)
        featkit.fbank(samples, lengths=[count] * clips, backend="torch")
    assert len(layouts) == 1


def test_autocast_does_not_coarsen_the_features(voice, place):
    samples = torch.tensor(voice / 32768, device=place["device"]).float()
    with torch.autocast(place["device"], torch.bfloat16):
        features = featkit.fbank(samples, backend=place["backend"], **OPTIONS[2])
    assert_close(features.cpu().numpy(), featkit.fbank(voice, **OPTIONS[2]))


def test_gradients_flow_back_to_the_samples(voice):
    samples = torch.tensor(voice[3000:7000] / 32768, device=device()).float()
    with torch.inference_mode():
        featkit.fbank(samples, backend="torch", num_mel_bins=31)
    gain = torch.ones((), device=device(), requires_grad=True)
    featkit.fbank(samples * gain, num_mel_bins=31).mean().backward()
    assert gain.grad.item() == pytest.approx(2, rel=1e-3)  # d/dg log(g² power) at g = 1


@pytest.mark.parametrize(
    ("samples", "arguments", "cause"),
    [
        (torch.zeros(2, 800), {}, "give its lengths"),
        (torch.zeros(2, 800), {"lengths": [800]}, "one length for each"),
        (torch.zeros(2, 800), {"lengths": [800, 801]}, "0 to 800"),
        (torch.zeros(2, 800), {"lengths": torch.tensor([1.0, 0.5])}, "whole numbers"),
        (torch.zeros(2, 800), {"lengths": [800, 800], "key": ["a"]}, "1 keys for 2"),
        (torch.zeros(800).int(), {}, "int16 or float"),
        (torch.full((800,), 999.0), {"backend": "torch"}, "sample_scale"),
        (torch.zeros(800, requires_grad=True), {"backend": "triton"}, "auto or torch"),
        (np.zeros(800), {"backend": "torch"}, "auto or cpu"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(samples, arguments, cause):
    with pytest.raises(featkit.UsageError, match=cause):
        featkit.fbank(samples, **arguments)
