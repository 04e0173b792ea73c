"""What a caller in Python is told."""

import inspect
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

import featkit
from featkit._cli.main import cli
from featkit._errors import EntryError, JobError, flags_as_keywords
from featkit._frontend.kinds import FEATURE_KINDS
from featkit._options.declare import OptionError
from featkit.training import AudioDataset, FeatureDataset
from tests.support.data_dirs import make_data_dir
from tests.support.files import run, write


def in_new_process(code):
    """Keywords are declared as modules load, so this sees only what `code` has loaded."""
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def test_every_flag_of_the_command_line_is_declared_as_a_keyword():
    for name in featkit.__all__:
        getattr(featkit, name)
    flags = {x.opts[0] for command in cli.commands.values() for x in command.params}
    command_line_only = {"--json", "--plot", "--print-config", "--no-commands", "--link"}
    undeclared = {x for x in flags if x.startswith("--") and flags_as_keywords(x) == x}
    assert undeclared == command_line_only


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("fbank", "--num-mel-bins --preset"),
        ("load_audio", "--channel --resampler"),
        ("FrontEnd", "--global-cmvn --then --channel"),
        ("open_table", "--trust-pickle"),
    ],
)
def test_a_function_declares_its_keywords_with_no_help_from_others(name, flags):
    code = f"import featkit; featkit.{name}; print(featkit.DataError({flags!r}))"
    assert in_new_process(code).split() == [x[2:].replace("-", "_") for x in flags.split()]


@pytest.mark.parametrize(
    ("shell", "python"),
    [
        ("go on with --skip-bad 1%.", "go on with skip_bad='1%'."),
        ("Use --pad-to 0, or --snip-edges=false.", "Use pad_to=0, or snip_edges=False."),
        ("Add --speed 0.9,1,1.1.", "Add speed=(0.9, 1, 1.1)."),
        ("--jobs must be 1 to 9", "jobs must be 1 to 9"),
        ("`prog --jobs 2` failed\n  | no --seed", None),
        ("x/--jobs.wav, '--seed' and tar --sort=name", None),
        ("Run featkit fbank --data-dir first.", None),
        ("cannot read sox --ignore-length a.wav", None),
        ("give --allow-commands, or in Python allow_commands=True.", None),
    ],
)
def test_only_featkits_own_flags_become_keywords(shell, python):
    assert featkit.extract_fbank  # Loading it declares its keywords.
    assert flags_as_keywords(shell) == (python or shell)


def test_errors_show_keywords_in_python_and_flags_for_the_command_and_configs(clips, voice):
    def message(function, *arguments, **keywords):
        with pytest.raises(featkit.FeatkitError) as caught:
            function(*arguments, **keywords)
        return str(caught.value)

    assert message(featkit.fbank, voice, num_mel_bins=1).startswith("num_mel_bins must be at least")
    assert (
        message(featkit.fbank, voice, num_mels=4)
        == "there is no option num_mels\n  Did you mean num_mel_bins?"
    )
    assert "skip_bad=1." in message(featkit.extract_fbank, write("x.scp", "a gone.wav"), "x.ark")
    assert "--skip-bad 1." in run("fbank", "x.scp", "x.ark", status=1).stderr
    write("x.conf", "--num-mel-bins=1")
    assert "x.conf:1: --num-mel-bins must" in message(featkit.FrontEnd.from_config, "x.conf")
    assert "samples is a list of lists" in message(featkit.fbank, [[0.0] * 500, [0.0] * 600])
    assert "lengths is a list of lists" in message(featkit.fbank, [voice], lengths=[[1], [1, 2]])


class UsersError(JobError):
    pass


@pytest.mark.parametrize(
    "error",
    [
        featkit.DataError("what", "hint"),
        JobError("what"),
        EntryError("what", "hint", "key"),
        OptionError("no --typo", "hint", ["typo"]),
        UsersError("what"),
    ],
)
def test_an_error_keeps_its_type_in_a_pickle_that_names_no_private_module(error):
    stored = pickle.dumps(error)
    copy = pickle.loads(stored)
    assert (type(copy), vars(copy), str(copy)) == (type(error), vars(error), str(error))
    assert b"featkit._" not in stored


def test_a_pickled_error_of_an_unknown_private_type_becomes_its_base():
    stored = pickle.dumps(JobError("what")).replace(b"JobError", b"OldError")
    assert type(pickle.loads(stored)) is featkit.DataError


WRONG = [object(), [[1], [1, 2]], {"a": 1}, "a\0b", math.nan, np.zeros(3), -1.5]


def calls(voice):
    front = featkit.FrontEnd()
    return {
        "fbank": (featkit.fbank, {"samples": voice}),
        "mfcc": (featkit.mfcc, {"samples": voice}),
        "load_audio": (featkit.load_audio, {"audio": "clips/spk1-utt1.wav"}),
        "FrontEnd": (featkit.FrontEnd, {}),
        "call": (front.__call__, {"audio": voice}),
        "stream": (front.stream, {}),
        "accept": (front.stream().accept, {"samples": voice}),
        "extract_fbank": (featkit.extract_fbank, {"audio": "wav.scp", "output": "x.ark"}),
        "extract_data_dir": (featkit.extract_data_dir, {"data_dir": make_data_dir(recordings=3)}),
        "convert": (featkit.convert, {"source": "feats.scp", "output": "x.ark"}),
        "compute_cmvn": (featkit.compute_cmvn, {"source": "feats.scp", "output": "x"}),
        "pack": (featkit.pack, {"source": "feats.scp", "output": "pack"}),
        "inspect": (featkit.inspect, {"source": "feats.scp"}),
        "slice_features": (
            featkit.slice_features,
            {"source": "feats.scp", "segments": write("s", "a spk1-utt1 0 1"), "output": "x.ark"},
        ),
        "load": (featkit.load, {"source": "feats.ark:10"}),
        "open_table": (featkit.open_table, {"source": "feats.scp"}),
        "FeatureDataset": (FeatureDataset, {"source": "feats.scp"}),
        "AudioDataset": (AudioDataset, {"audio": "wav.scp", "front": front}),
    }


@pytest.mark.parametrize(
    "name",
    [
        "fbank",
        "mfcc",
        "load_audio",
        "FrontEnd",
        "call",
        "stream",
        "accept",
        "extract_fbank",
        "extract_data_dir",
        "convert",
        "compute_cmvn",
        "pack",
        "inspect",
        "slice_features",
        "load",
        "open_table",
        "FeatureDataset",
        "AudioDataset",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_no_argument_gives_one_of_pythons_own_errors(name, voice, feats):
    function, valid = calls(voice)[name]
    keywords = [
        x.name
        for x in inspect.signature(function).parameters.values()
        if x.kind is not x.VAR_KEYWORD
    ]
    keywords += FEATURE_KINDS[name].fields() if name in FEATURE_KINDS else []
    bare, refusals = [], 0
    for keyword in keywords:
        for value in WRONG:
            try:
                function(**valid | {keyword: value})
            except featkit.FeatkitError:
                refusals += 1
            except Exception as error:
                bare.append(f"{keyword}={value!r}: {error!r}")
    assert not bare and refusals


EXTREMES = [1e-320, 1e-45, 1e-30, 1e30, 1e38, 1e300]


@pytest.mark.slow
@pytest.mark.parametrize("kind", FEATURE_KINDS)
@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
def test_an_extreme_option_is_refused_or_gives_finite_features(kind, voice):
    samples, wrong = np.concatenate([voice[:4000], np.zeros(1000, np.int16)]), []
    numeric = [
        name
        for name, x in FEATURE_KINDS[kind].fields().items()
        if isinstance(x.default, float | tuple)
    ]
    for name in numeric:
        more = {"unit_variance": "sample"} if name.endswith("_offset") else {}
        more |= {"vtln_warp": 0.9} if name in ("vtln_low", "vtln_high") else {}
        more |= {"process": True} if kind == "pitch" else {}
        for value in (*EXTREMES, *(-x for x in EXTREMES)):
            try:
                if not np.isfinite(
                    featkit.FrontEnd(features=kind, **more, **{name: value})(samples)
                ).all():
                    wrong.append((name, value))
            except featkit.FeatkitError:
                pass
            except RuntimeWarning as warning:
                wrong.append((name, value, str(warning)))
    assert not wrong


def test_a_time_that_falls_just_short_of_a_sample_gets_a_warning(clips):
    flags = "--sample-frequency=22050", "--allow-upsample", "wav.scp", "x.ark"
    assert "11.6 ms is 255 samples at 22050 Hz" in run("fbank", "--frame-shift=11.6", *flags).stderr
    for exact in ("--frame-shift=10", "--frame-shift=11.61", "--hop-length=256"):
        assert "warning" not in run("fbank", exact, *flags).stderr


def test_a_fractional_row_is_refused_by_its_arguments_name(feats):
    with pytest.raises(featkit.UsageError, match="start must be a whole number"):
        featkit.open_table("feats.scp").rows("spk1-utt1", 1.5, "x")


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("f2")])
def test_dtype_may_be_a_numpy_type(feats, dtype):
    featkit.convert("feats.scp", "x.npz", dtype=dtype)
    assert featkit.open_table("x.npz")["spk1-utt1"].dtype == np.float16


@pytest.mark.parametrize(("good", "bad", "limit"), [(29, 1, "1"), (99, 2, "2"), (99, 1, "1%")])
def test_the_suggested_skip_bad_lets_the_job_through(clips, good, bad, limit):
    lines = [f"{n} clips/spk1-utt1.wav\n" for n in range(good)]
    write("x.scp", "".join(lines + [f"bad{n} gone.wav\n" for n in range(bad)]))
    assert f"--skip-bad {limit}." in run("fbank", "x.scp", "x.ark", status=1).stderr
    assert f"{bad} skipped" in run("fbank", "--skip-bad", limit, "x.scp", "x.ark").stderr
