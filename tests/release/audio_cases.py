"""Cases of fbank and mfcc."""

from tests.release.audio_inputs import FORMATS, path_of
from tests.release.case import Case, call, command, job, sample, single_steps

JOBS, VIA, KINDS = (1, 2, 5), ("cli", "py"), ("fbank", "mfcc")
SKIP = {"skip_bad": "all"}


def _cut(audio, segments):
    return audio, {"segments": f"in/{segments}.segments"}


SHORT = {
    **{name: (f"in/{name}.scp", {}) for name in ("formats", "commands", "tiny", "silent")},
    "channel": ("in/stereo.scp", {"channel": 1}),
    "offsets": ("in/archive.scp", {}),
    "archive": ("ark:in/archive.ark", {}),
    "archive_command": ("ark:cat in/archive.ark |", {}),
    "list_stdin": ("-", {"stdin": "in/formats.scp"}),
    "folder": ("in/short", {}),
    "segments": _cut("in/medium.scp", "ordered"),
    "shuffled": _cut("in/medium.scp", "ordered_shuffled"),
    "tiny_segments": _cut("in/medium.scp", "tiny"),
    "bad": ("in/bad.scp", SKIP),
}
LONG = {
    **{name: (f"in/long_{name}.scp", {}) for name in (*FORMATS, "command", "silent", "pair")},
    **{name: (f"in/long_{name}.scp", SKIP) for name in ("nan", "damaged", "failing")},
    "channel": ("in/long_stereo.scp", {"channel": 1}),
    "offsets": ("in/long_archive.scp", {}),
    "archive": ("ark:in/long_archive.ark", {}),
    "archive_command": ("ark:cat in/long_archive.ark |", {}),
    "segments": _cut("in/long_recordings.scp", "long"),
    "shuffled": _cut("in/long_recordings.scp", "long_shuffled"),
    "spoiled_segments": ("in/long_spoiled.scp", {"segments": "in/spoiled.segments"} | SKIP),
}
MEDIUM = {form: (path_of("medium", form), {}) for form in FORMATS}
OPTIONS = {
    "plain": {},
    "dither": {"dither": 1.0, "seed": 7},
    "unsnipped": {"snip_edges": False},
    "unsnipped_dither": {"snip_edges": False, "dither": 0.5},
    "energy": {"use_energy": True, "raw_energy": False, "energy_floor": 1.0, "htk_compat": True},
    "mean": {"subtract_mean": True},
    "down": {"sample_frequency": 11025, "allow_downsample": True},
    "up": {"sample_frequency": 20000, "allow_upsample": True, "snip_edges": False},
    "utt2warp": {"vtln_map": "in/utt2warp"},
    "spk2warp": {"vtln_map": "in/spk2warp", "utt2spk": "in/utt2spk"},
    "gaps": {"frame_shift": 37.0},
    "unsnipped_gaps": {"frame_shift": 37.0, "snip_edges": False},
    "wide": {"num_mel_bins": 120},
    "kaldi": {"preset": "kaldi"},
    "wenet": {"preset": "wenet"},
    "lhotse": {"preset": "lhotse"},
    "min_duration": {"min_duration": 1.6},
}
# These make long features of short audio.
DENSE = {
    "shift": {"frame_shift": 1.0},
    "shift_unsnipped": {"frame_shift": 1.0, "snip_edges": False, "dither": 1.0},
    "shift_mean": {"frame_shift": 1.0, "subtract_mean": True, "use_energy": True},
    "shift_down": {"frame_shift": 1.0} | OPTIONS["down"],
    "bins": {"frame_length": 128.0, "frame_shift": 4.0, "num_mel_bins": 400},
}
OUTPUTS = {
    "ark": (["out.ark", "out.scp"], {}),
    "sides": (["ark,scp:o.ark,o.scp"], {"write_utt2dur": "dur", "write_num_frames": "ark:frames"}),
    "text": (["ark,t:out.txt", "out.scp"], {}),
    "stdout": (["ark:-"], {"write_num_frames": "frames", "write_utt2dur": "ark:dur"}),
    "pipe": (["ark:| cat > piped.ark"], {}),
    **{
        f"method{method}": (
            ["out.ark", "out.scp"],
            {"compress": True, "compression_method": method},
        )
        for method in range(1, 6)  # Features lie beyond the ranges of 6 and 7, and are refused.
    },
    "compressed_stdout": (["-"], {"compress": True}),
    **{form: ([f"{form}:out", "out.scp"], {}) for form in ("npy", "htk", "pickle")},
    **{form: ([f"out.{form}"], {}) for form in ("npz", "pkl")},
}


def _extraction(name, kind, audio, options, output, jobs, via):
    (source, reading), (names, writing) = audio, output
    options = reading | options | writing | {"jobs": jobs, "rejects": "rejects"}
    return Case(name, [job(via, f"extract_{kind}", source, *names, **options)])


def _grid(group, count, inputs, options, allowed):
    axes = KINDS, inputs, options, OUTPUTS, JOBS, VIA
    return [
        _extraction(name, kind, inputs[audio], options[chosen], OUTPUTS[output], jobs, via)
        for name, (kind, audio, chosen, output, jobs, via) in sample(
            group, count, *axes, allowed=allowed
        )
    ]


def _suits_tiny(kind, audio, options, output, *_):
    """A minimum would leave none of them, and a file for each is slow."""
    is_unfit = options == "min_duration" or output in ("npy", "htk", "pickle")
    return not (audio.startswith("tiny") and is_unfit)


def _is_quick(kind, audio, options, output, *_):
    """Text is slow to write, so it gets narrow features."""
    return output != "text" or (kind == "mfcc" and audio not in ("segments", "shuffled", "pair"))


LONG_WAV = path_of("long", "wav16")

CASES = [
    *_grid("short", 45, SHORT, OPTIONS, _suits_tiny),
    *_grid("long", 70, LONG, OPTIONS, _is_quick),
    *_grid("dense", 20, MEDIUM, DENSE, _is_quick),
    *single_steps(
        "audio",
        {
            "lone_npy": command(f"fbank {path_of('short', 'flac')} out.npy"),
            "long_lone_npy": command(f"fbank --jobs 2 {LONG_WAV} out.npy"),
            "long_text": command(f"fbank --jobs 2 --frame-shift 13 {LONG_WAV} ark,t:-"),
            "long_stdin": command("mfcc --jobs 2 ark:- out.ark", stdin="in/long_archive.ark"),
            "own_rates": command("fbank --jobs 1 --num-mel-bins 40 in/rates.scp out.ark"),
            "one_rate": command(
                "fbank --sample-frequency 16000 --allow-upsample --allow-downsample "
                "--write-utt2dur dur in/rates.scp out.ark"
            ),
            "min_segment_length": command(
                "fbank --min-segment-length 0.1 --segment-rounding truncate --rejects rejects "
                "--segments in/ordered.segments in/medium.scp out.ark"
            ),
        },
    ),
    *single_steps(
        "refused",
        {
            "bad": command("fbank in/bad.scp out.ark out.scp", status=1),
            "over_the_limit": command("fbank --jobs 1 --skip-bad 1 in/bad.scp out.ark", status=1),
            "long_nan": command("fbank --jobs 2 in/long_nan.scp out.ark out.scp", status=1),
            "long_nan_stream": command("fbank in/long_nan.wav ark:-", status=1),
            "long_damaged": call("extract_mfcc", "in/long_damaged.scp", "npy:out", status=1),
            "many_in_one_npy": command("fbank in/long_wav16.scp out.npy", status=1),
            "rate": call("extract_fbank", LONG_WAV, "out.ark", sample_frequency=8000, status=1),
            "option": call("extract_fbank", LONG_WAV, "out.ark", num_mel_bins=1, status=2),
            "all_too_short": command("fbank --min-duration 1 in/tiny.scp out.ark", status=1),
        },
    ),
]
