"""Files that `cat` has joined, streams that start late, and sound that starts after its picture."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from featkit._audio.flac.header import read_frame_header
from featkit._audio.formats import stated_length
from featkit._io.stores import MemoryStore
from tests.support.encoding import decoded_by_pyav, ffmpeg, load, load_error
from tests.support.files import extract, wav_bytes, write
from tests.support.oracles import program
from tests.support.reference import reference_fbank
from tests.support.tolerance import assert_close

FRAGMENTS = "-frag_duration 500000 -movflags empty_moov"


@pytest.fixture
def two(voice):
    """Encodes two different recordings alike, and gives their bytes."""

    def encoded(extension, options=""):
        for name, samples in ("a", np.tile(voice, 2)), ("b", voice[::-1]):
            ffmpeg(f"-i {write('in.wav', wav_bytes(samples))} {options} {name}.{extension}")
        return [Path(f"{name}.{extension}").read_bytes() for name in "ab"]

    return encoded


def first_fragment(contents):
    return contents.index(b"moof") - 4


@pytest.mark.parametrize(
    "options",
    [
        "",
        "-c:a alac",
        "-movflags faststart",
        FRAGMENTS,
        f"{FRAGMENTS}+default_base_moof",
        f"{FRAGMENTS}+dash+global_sidx",
    ],
)
@pytest.mark.parametrize("between", [b"", b"TAG".ljust(128)], ids=["nothing", "a tag"])
def test_joined_mp4_files_give_the_samples_of_each(two, options, between):
    first, second = two("m4a", options)
    expected = np.concatenate([decoded_by_pyav(f"{name}.m4a")[:, 0] for name in "abb"])
    joined = first + between + second + second
    np.testing.assert_array_equal(load(joined), expected)
    np.testing.assert_array_equal(load(write("joined.m4a", joined)), expected)


def test_stated_length_counts_each_joined_mp4_file(two, voice):
    count, rate = stated_length(MemoryStore(b"".join(two("m4a"))), 16000)
    assert count / rate == pytest.approx(3 * len(voice) / 16000, abs=0.15)


def test_a_stream_whose_pieces_repeat_its_header_is_one_recording(two):
    contents = two("m4a", f"{FRAGMENTS}+default_base_moof+skip_trailer")[0]
    header, middle = contents[: first_fragment(contents)], contents.rindex(b"moof") - 4
    joined = contents[:middle] + header + contents[middle:]
    np.testing.assert_array_equal(load(joined), decoded_by_pyav("a.m4a")[:, 0])


def test_fragments_of_a_second_stream_without_its_header_are_refused(two):
    first, second = two("m4a", f"{FRAGMENTS}+default_base_moof")
    assert "fragments go back in time" in load_error(first + second[first_fragment(second) :])


@pytest.mark.parametrize("options", ["", "-movflags faststart", FRAGMENTS])
def test_a_truncated_mp4_file_among_joined_ones_is_refused(two, options):
    first, second = two("m4a", options)
    assert "truncated" in load_error(first + second[: len(second) // 2])
    assert "truncated" in load_error(first[: len(first) // 2] + second)


def test_joined_quicktime_files_that_do_not_mark_their_start_are_refused(two):
    first, second = (x.replace(b"ftyp", b"free") for x in two("mov"))
    assert len(load(first))
    assert "another MP4 file follows" in load_error(first + second)


@pytest.mark.parametrize(
    "extension", ["aiff", "au", "caf", "flv", "sox", "tta", "voc", "w64", "wma"]
)
def test_other_joined_files_are_refused_and_the_hint_joins_them(two, extension):
    first, second = two(extension, "-c:a aac" if extension == "flv" else "")
    message = load_error(first + second)
    assert "file follows its samples" in message and "join those with sox" in message
    for name in "ab":
        ffmpeg(f"-i {name}.{extension} {name}.wav")
    subprocess.run([program("sox"), "a.wav", "b.wav", "both.wav"], check=True)
    assert abs(len(load("both.wav")) - len(load(first)) - len(load(second))) <= 1024


def video(voice, output, delay):
    source = f"-itsoffset {delay} -i {write('in.wav', wav_bytes(voice))}"
    ffmpeg(f"-f lavfi -i color=d=4:s=32x32 {source} {output}")
    return output.split()[-1]


@pytest.mark.parametrize("output", ["-c:a flac a.mkv", "-c:a pcm_s16le a.mov", "-c:a alac a.mov"])
@pytest.mark.parametrize("delay", [0, 0.04, 1.5])
def test_a_segment_of_a_video_has_the_times_of_its_picture(voice, output, delay):
    name = video(voice, output, delay)
    np.testing.assert_array_equal(load(name), np.r_[np.zeros(int(16000 * delay)), voice] / 32768)
    write("wav.scp", f"film {name}\n")
    write("segments", f"line film {delay + 0.5} {delay + 1.25}\n")
    assert_close(extract(segments="segments")["line"], reference_fbank(voice[8000:20000]))


@pytest.mark.parametrize("output", ["a.mp4", "a.mkv", "a.webm", "a.ts", "-c:a aac a.flv", "a.wmv"])
def test_lossy_sound_lies_where_ffmpeg_puts_it_beside_the_picture(voice, output):
    name = video(voice, output, 1.5)
    in_step = "aresample=16000:async=1:min_hard_comp=0.001:first_pts=0"
    picture = "-map 0:v -f null -"  # Otherwise ffmpeg starts a broadcast at its sound.
    decoded = ffmpeg(f"-copyts -start_at_zero -i {name} -af {in_step} -f f32le - {picture}")
    ours, theirs = load(name, sample_rate=16000), np.frombuffer(decoded, "<f4")
    spectrum = np.fft.rfft(ours, 2**17) * np.fft.rfft(theirs, 2**17).conj()
    lag = (np.fft.irfft(spectrum).argmax() + 2**16) % 2**17 - 2**16
    # FFmpeg's versions differ on whether Opus's 6.5 ms of padding lie before the stated start.
    assert abs(lag) <= (112 if name == "a.webm" else 16)


def test_sound_with_no_picture_or_only_a_cover_starts_at_its_first_sample(voice):
    source = f"-itsoffset 1.5 -i {write('in.wav', wav_bytes(voice))}"
    ffmpeg("-f lavfi -i color=s=32x32 -frames:v 1 cover.png")
    ffmpeg(f"{source} -c:a alac plain.m4a")
    ffmpeg(f"-i cover.png {source} -c:a alac -c:v copy -disposition:v attached_pic album.m4a")
    for name in ("plain.m4a", "album.m4a"):
        np.testing.assert_array_equal(load(name), voice / 32768)


def flac_frames(samples, rate, *options):
    """The header that the flac program writes to a pipe, and its frames of 1,000 samples."""
    raw = ["--force-raw-format", "--endian=little", "--sign=signed", "--bps=16"]
    form = [f"--channels={samples.shape[1]}", f"--sample-rate={rate}", "--blocksize=1000"]
    arguments = [program("flac"), "-sc", "--lax", *raw, *form, *options, "-"]
    made = subprocess.run(arguments, input=samples.tobytes(), capture_output=True, check=True)
    analysis = [program("flac"), "-sac", write("whole.flac", made.stdout)]
    lines = subprocess.run(analysis, capture_output=True, text=True).stdout.splitlines()
    starts = [int(x.split("offset=")[1].split()[0]) for x in lines if x.startswith("frame=")]
    return [made.stdout[a:b] for a, b in zip([0, *starts], [*starts, None], strict=True)]


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (11025, 2), (12000, 1), (70010, 3)])
@pytest.mark.parametrize("first", [0, 3, 130])
@pytest.mark.parametrize("has_header", [False, True])
def test_a_flac_stream_may_start_at_any_frame(voice, rate, channels, first, has_header):
    samples = np.resize(voice, (160_500, channels))
    header, *frames = flac_frames(samples, rate)
    name = write("a.flac", b"".join([header] * has_header + frames[first:]))
    warning, expected = "cut from a longer stream" if first else None, samples[1000 * first :]
    np.testing.assert_array_equal(load(name, warning, channel="each"), expected / 32768)
    cut = load(name, warning, start=9000 / rate, end=20000 / rate, channel=0)
    np.testing.assert_array_equal(cut, expected[9000:20000, 0] / 32768)


def test_a_flac_stream_without_its_header_is_still_checked(voice):
    frames = flac_frames(voice[:, None], 16000)[4:]
    assert "lost, repeated or moved" in load_error(b"".join(frames[:5] + frames[6:]))
    assert "truncated" in load_error(b"".join(frames)[:-9])


@pytest.mark.parametrize("times", ["-ss 0.6", "-ss 0.6 -t 0.5"])
def test_flac_that_was_cut_under_its_old_header_is_refused_with_that_cause(voice, times):
    ffmpeg(f"-i {write('in.wav', wav_bytes(voice))} -frame_size 1600 whole.flac")
    ffmpeg(f"-i whole.flac {times} -c copy cut.flac")
    message = load_error("cut.flac")
    assert "its first frame is that of 0.60 s" in message and "damaged" not in message
    ffmpeg("-i cut.flac new.flac")
    np.testing.assert_array_equal(load("new.flac")[:8000], voice[9600:17600] / 32768)


def test_bare_aac_is_not_taken_for_flac(voice):
    ffmpeg(f"-i {write('in.wav', wav_bytes(voice))} -write_mpeg2 1 a.aac")
    contents = Path("a.aac").read_bytes()
    # Bits 43 to 53 of a frame tell how full a buffer is, which no decoder minds.
    changed = (
        contents[:5] + bytes([contents[5] & 0xE0 | x >> 6, (x & 63) << 2]) + contents[7:]
        for x in range(2048)
    )
    alike = next(x for x in changed if read_frame_header(MemoryStore(x), 0))
    np.testing.assert_array_equal(load(alike), decoded_by_pyav("a.aac")[:, 0])
