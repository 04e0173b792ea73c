"""Cases of the commands that read features. Every source but `many` has a long matrix."""

from tests.release.audio_cases import JOBS, VIA
from tests.release.audio_cases import OUTPUTS as AUDIO_OUTPUTS
from tests.release.case import Case, call, command, job, sample, single_steps

SOURCES = {
    **{name: f"in/{name}.ark" for name in ("double", "cm", "cm2", "cm3", "text")},
    **{name: f"in/{name}.scp" for name in ("ranges", "piped")},
    **{name: f"in/{name}" for name in ("npy", "fortran", "htk", "pickle", "pack")},
    "ark": "in/feats.ark",
    "scp": "in/feats.scp",
    "npz": "in/feats.npz",
    "deflated": "in/deflated.npz",
    "half": "in/half.npz",
    "pkl": "in/feats.pkl",
    "stdin": "-",
    "command": "ark:cat in/cm.ark |",
}
# Text is slow to write, so it has cases of its own.
OUTPUTS = {name: output for name, output in AUDIO_OUTPUTS.items() if name != "text"} | {
    "sides": (["ark,scp:out.ark,out.scp"], {"write_num_frames": "frames"}),
    "stdout": (["ark:-"], {}),
}
CHANGES = {
    "copy": {},
    "keys": {"keys": "in/keys"},
    **{dtype: {"dtype": dtype} for dtype in ("float16", "float32", "float64")},
    "global": {"cmvn": "in/global.stats"},
    "json": {"cmvn": "in/global.json", "norm_vars": True},
    "speaker": {"cmvn": "in/speaker.ark", "utt2spk": "in/speakers", "norm_vars": True},
    "utterance": {"cmvn": "ark:in/utterance.stats"},
}
RULES = {
    "kaldi": ("in/cuts", {}),
    "unsnipped": ("in/cuts", {"snip_edges": False, "min_segment_length": 0.1}),
    "ranges": ("in/cuts", {"rule": "ranges"}),
    "captions": ("in/captions", {"rule": "captions", "frame_rate": 100}),
    "columns": ("in/cuts", {"columns": "0-7,11", "dtype": "float32"}),
    "bad": ("in/bad_cuts", {"skip_bad": 2}),
}
STATISTICS = {
    "global": (["stats"], {}),
    "text": (["stats"], {"binary": False}),
    "json": (["stats.json"], {}),
    "npy": (["stats.npy"], {}),
    "speaker": (["stats.ark", "stats.scp"], {"utt2spk": "in/speakers"}),
    "utterance": (["ark:-"], {}),
}
PACKS = {
    "bare": {"shuffle": False},
    "text": {"text": "in/text", "labels": "in/speakers", "seed": 3},
    "chars": {"text": "in/text", "unit": "char", "shard_size": "12M"},
    "captions": {"captions": "in/captions", "frame_rate": 100},
    "float16": {"labels": "in/speakers", "dtype": "float16"},
}


def _case(name, via, function, source, *arguments, **options):
    if source == "stdin":
        options["stdin"] = "in/feats.ark"
    step = job(via, function, SOURCES[source], *arguments, rejects="rejects", **options)
    return Case(name, [step])


def _is_possible(source, change, output, *_):
    if "cmvn" in CHANGES[change] and source in ("text", "ranges"):  # They have other widths.
        return False
    if change == "float16":
        return output in ("npy", "pickle", "npz", "pkl")
    return change not in ("float32", "float64") or not (
        "compress" in OUTPUTS[output][1] or output == "htk"
    )


def _conversions():
    axes = SOURCES, CHANGES, OUTPUTS, JOBS, VIA
    for name, row in sample("convert", 50, *axes, allowed=_is_possible):
        source, change, output, jobs, via = row
        names, writing = OUTPUTS[output]
        yield _case(name, via, "convert", source, *names, jobs=jobs, **CHANGES[change], **writing)


def _slices():
    def allowed(source, rule, output, *_):
        return rule != "columns" or "compress" not in OUTPUTS[output][1]

    sources = [source for source in SOURCES if source != "ranges"]  # It ends before the cuts do.
    for name, row in sample("slice", 24, sources, RULES, OUTPUTS, JOBS, VIA, allowed=allowed):
        source, rule, output, jobs, via = row
        (cuts, cutting), (names, writing) = RULES[rule], OUTPUTS[output]
        yield _case(
            name, via, "slice_features", source, cuts, *names, jobs=jobs, **cutting | writing
        )


def _statistics():
    sources = [source for source in SOURCES if source != "ranges"]  # Its widths differ.
    for name, (source, kind, via) in sample("cmvn", 19, sources, STATISTICS, VIA):
        names, options = STATISTICS[kind]
        yield _case(name, via, "compute_cmvn", source, *names, **options)


def _packs():
    sources = "scp", "cm", "double", "fortran", "deflated", "half", "pack", "htk"
    for name, (source, kind, jobs, via) in sample("pack", 12, sources, PACKS, JOBS, VIA):
        yield _case(name, via, "pack", source, "out", jobs=jobs, **PACKS[kind])


def _inspect(arguments, status=0):
    return command(f"inspect --json {arguments}", status=status)


CASES = [
    *_conversions(),
    *_slices(),
    *_statistics(),
    *_packs(),
    *single_steps(
        "convert",
        {
            "index_only": command("convert in/cm.ark out.scp"),
            "relocate": command("convert --relocate in=in/../in in/feats.scp out.scp"),
            "to_text": command("convert --jobs 2 in/cm.ark ark,t:out.txt out.scp"),
            "text_to_text": command("convert --binary=false in/text.ark out.txt"),
            "decompress": command("convert --compress=false --jobs 5 in/cm.ark out.ark"),
            "lone_npy": command("convert in/fortran/long.npy out.npy"),
            "lone_htk": command("convert in/htk/long.htk out.ark"),
            "many": command("convert --compress --jobs 5 in/many.scp out.ark out.scp"),
            "many_npz": command("convert --dtype float16 in/many.ark out.npz"),
            "stale": command("convert --skip-bad 2 --rejects rejects in/stale.scp out.ark"),
            "nan_copied": command("convert in/spoiled out.ark"),
            "nan_skipped": command("convert --compress --skip-bad 1 --rejects r in/spoiled -"),
            "nan_refused": call("convert", "in/spoiled", "out.ark", compress=True, status=1),
            "cut_refused": call("convert", "in/cut_feats.ark", "out.npz", skip_bad=9, status=1),
        },
    ),
    *single_steps(
        "slice",
        {
            "index_only": command("slice --rule ranges in/feats.scp in/cuts out.scp"),
            "to_text": command("slice --columns 0-3 in/feats.scp in/cuts ark,t:-"),
            "refused": command("slice in/feats.scp in/bad_cuts out.ark", status=1),
        },
    ),
    *single_steps(
        "cmvn",
        {
            "many": command("cmvn --utt2spk in/utt2spk in/many.scp stats.ark"),
            "nan_skipped": command("cmvn --skip-bad 1 --rejects rejects in/spoiled stats"),
        },
    ),
    *single_steps(
        "pack",
        {
            "many": command("pack --jobs 2 --shard-size 1M --labels in/utt2spk in/many.scp out"),
            "stale": command("pack --skip-bad 2 --rejects rejects in/stale.scp out"),
        },
    ),
    *single_steps(
        "inspect",
        {
            **{
                name: _inspect(SOURCES[name])
                for name in ("scp", "cm", "double", "text", "fortran", "deflated", "pack")
            },
            "many": _inspect("in/many.ark"),
            "nan": _inspect("in/spoiled", 1),
            "stale": _inspect("in/stale.scp", 1),
            "short_key": _inspect("in/feats.scp first"),
            "long_key": _inspect("in/cm.ark long"),
            "against_equal": _inspect("in/feats.scp --against in/fortran"),
            "against_compressed": _inspect("in/feats.scp --against in/cm.ark", 1),
            "against_dithered": _inspect("in/feats.ark long --against in/dithered.ark", 1),
            "against_tolerance": _inspect("in/half.npz --against in/feats.ark --tolerance 0.1"),
            "audio": _inspect("--jobs 2 in/long_pair.scp"),
            "audio_folder": _inspect("in/short"),
            "audio_key": _inspect("in/long_flac.scp long"),
            "audio_segments": _inspect(
                "--allow-commands --jobs 5 --segments in/long.segments in/long_recordings.scp"
            ),
            "audio_nan": _inspect("in/long_nan.scp", 1),
            "audio_damaged": _inspect("in/long_damaged.scp", 1),
        },
    ),
]
