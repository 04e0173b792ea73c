"""Cases of --data-dir."""

from tests.release.audio_cases import JOBS, KINDS, OPTIONS, VIA
from tests.release.audio_inputs import LISTS, SEGMENTS, lines, speakers_of
from tests.release.case import Case, call, command, sample


def data_dir(audio, segments=None):
    speakers = speakers_of(segments or audio)
    lists = {"wav.scp": audio, "utt2spk": speakers, "text": dict.fromkeys(speakers, "some words")}
    if segments:
        lists["segments"] = segments
    return {f"data/{name}": lines(entries) for name, entries in lists.items()}


DIRECTORIES = {
    "formats": data_dir(LISTS["formats"] | {"piped": LISTS["commands"]["flac"]}),
    "segments": data_dir(LISTS["medium"], SEGMENTS["ordered_shuffled"]),
    "tiny": data_dir(LISTS["tiny"] | LISTS["silent"]),
    "warps": data_dir(LISTS["long_wav16"]) | {"data/spk2warp": "a 0.9\nb 1.1\nc 1.05\n"},
    "bad": data_dir(LISTS["bad"]),
    "disagreeing": data_dir(LISTS["formats"])
    | {"data/utt2spk": lines(speakers_of([*LISTS["formats"], "unheard"][1:]))},
    "long": data_dir(LISTS["long_pair"]),
    "long_segments": data_dir(LISTS["long_recordings"], SEGMENTS["long"]),
    "long_nan": data_dir(LISTS["long_nan"]),
    "long_damaged": data_dir(LISTS["long_damaged"]),
}
CHOICES = {
    **{name: OPTIONS[name] for name in ("plain", "unsnipped_dither", "mean", "down")},
    "min_duration": OPTIONS["min_duration"],
    "compress": {"compress": True},
    "method3": {"compress": True, "compression_method": 3, "feat_dir": "feats"},
}


def _case(name, kind, directory, choice, parts, fixing, jobs, via):
    options = CHOICES[choice] | {"parts": parts, "jobs": jobs, "fix_data_dir": fixing == "fix"}
    options |= {"skip_bad": "all", "rejects": "rejects"}
    if via == "py":
        step = call("extract_data_dir", "data", kind, allow_commands=True, **options)
    else:
        flags = " ".join(f"--{flag}={str(value).lower()}" for flag, value in options.items())
        step = command(f"{kind} --data-dir data {flags}")
    return Case(name, [step], DIRECTORIES[directory])


_AXES = KINDS, DIRECTORIES, CHOICES, (1, 2, 3), ("fix", "keep"), JOBS, VIA
CASES = [
    *(_case(name, *row) for name, row in sample("directory", 24, *_AXES)),
    Case(
        "directory-part_by_part",
        [
            command("fbank --data-dir data --parts 2 --part 2"),
            command("fbank --data-dir data --parts 2 --part 1"),
            command("fbank --data-dir data --jobs 2"),
            command("inspect --json data"),
            command("pack data pack"),
        ],
        DIRECTORIES["warps"],
    ),
    Case(
        "directory-made_again",
        [command("mfcc --data-dir data --parts 2"), command("mfcc --data-dir data --compress")],
        DIRECTORIES["warps"],
    ),
    Case(
        "directory-refused", [command("fbank --data-dir data", status=1)], DIRECTORIES["long_nan"]
    ),
]
