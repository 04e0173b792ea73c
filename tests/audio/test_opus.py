"""Ogg Opus gives libopus's samples, also where its frames are joined into fewer packets."""

import av
import numpy as np
import pytest

from featkit._audio import ffmpeg as decoder_module
from tests.support.encoding import ffmpeg, load
from tests.support.files import wav_bytes, write


def write_opus(samples, milliseconds, bits, **options):
    with av.open("a.opus", "w") as container:
        options |= {"frame_duration": str(milliseconds)}
        stream = container.add_stream("libopus", 48000, options=options)
        layout = ("mono", "stereo")[samples.shape[1] - 1]
        stream.codec_context.layout, stream.codec_context.bit_rate = layout, bits
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", layout)
        frame.rate, frame.pts = 48000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize(
    ("channels", "milliseconds", "bits"),
    [
        (1, 20, 12000),
        (1, 20, 48000),
        (2, 20, 256000),
        (1, 2.5, 64000),
        (2, 60, 24000),
        (1, 120, 32000),
    ],
)
def test_joined_packets_give_the_samples_of_libopus_packet_by_packet(
    voice, monkeypatch, channels, milliseconds, bits
):
    speech = np.concatenate([voice, np.zeros(9000, np.int16), voice]).repeat(3)[:-77]
    write_opus(np.stack([speech, speech[::-1]][:channels], axis=1), milliseconds, bits)
    calls, joined = [], decoder_module._join_opus_packets
    monkeypatch.setattr(
        decoder_module, "_join_opus_packets", lambda packets: calls.append(1) or joined(packets)
    )
    ours = load("a.opus", channel="each")
    with av.open("a.opus") as container:
        own, decoder = (
            container.streams.audio[0].codec_context,
            av.CodecContext.create("libopus", "r"),
        )
        decoder.extradata, decoder.layout = own.extradata, own.layout
        decoder.options = {"request_sample_fmt": "flt"}
        frames = [frame for x in container.demux() if x.size for frame in decoder.decode(x)]
        theirs = np.hstack([frame.to_ndarray() for frame in frames]).reshape(-1, channels)
    assert calls and len(ours) == len(speech)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("family", [1, 255])
@pytest.mark.parametrize("channels", [1, 2, 4])
def test_any_mapping_of_channels_is_read(voice, family, channels):
    """With family 255 each channel is an Opus stream of its own."""
    layout = {1: "mono", 2: "stereo", 4: "quad"}[channels]
    gains = "|".join(f"c{n}={1 / (n + 1)}*c0" for n in range(channels))
    source = f"-i {write('a.wav', wav_bytes(voice))} -af pan={layout}|{gains} -ar 48000"
    ffmpeg(f"{source} -c:a libopus -mapping_family {family} a.opus")
    decoded = ffmpeg("-c:a libopus -request_sample_fmt flt -i a.opus -f f32le -")
    expected = np.frombuffer(decoded, "<f4").reshape(-1, channels)
    assert len(expected) == 3 * len(voice)
    np.testing.assert_allclose(load("a.opus", channel="each"), expected, atol=1e-3)
