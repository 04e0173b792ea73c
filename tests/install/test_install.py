"""featkit as users get it, in fresh environments outside the checkout. It needs a package index."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import av
import pytest
import soundfile
import soxr

from tests.support.data_dirs import assert_valid, make_data_dir
from tests.support.files import ROOT
from tests.support.kaldi import program, read_ark
from tests.support.reference import reference_fbank
from tests.support.tolerance import assert_close

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST, *_, NEWEST = re.findall(r"Python :: (3\.[0-9]+)", " ".join(PROJECT["classifiers"]))
ON_A_CLUSTER = """python -c "
import distributed, featkit
local = {'host': '127.0.0.1', 'protocol': 'tcp', 'dashboard_address': '127.0.0.1:0'}
with distributed.LocalCluster(processes=False, **local) as c:
    assert featkit.extract_data_dir('data/train', 'mfcc', scheduler=c.scheduler_address).parts_made
" """
FROM_PARQUET = """python -c "
import featkit, pyarrow.parquet
audio = [{'bytes': open('clips/spk1-utt1.wav', 'rb').read(), 'path': 'a.wav'}]
pyarrow.parquet.write_table(pyarrow.table({'audio': audio}), 'a.parquet')
assert featkit.extract_fbank('a.parquet', 'a.ark').utterances == 1
with pyarrow.ipc.new_stream('a.arrow', pyarrow.table({'audio': audio}).schema) as stream:
    stream.write(pyarrow.table({'audio': audio}))
featkit.extract_fbank('a.arrow', 'feats.parquet')
stored = pyarrow.parquet.read_table('feats.parquet')['feats'].to_pylist()
assert stored == [featkit.open_table('a.ark')['a'].tolist()]
assert stored == [featkit.open_table('feats.parquet')['a'].tolist()]
" """
LILCOM_MANIFEST = """echo '{"type": "fbank", "num_frames": 3, "num_features": 2, "start": 0,
"duration": 0.03, "frame_shift": 0.01, "sampling_rate": 16000, "recording_id": "a",
"storage_type": "lilcom_files", "storage_path": ".", "storage_key": "a.llc"}' | paste -s > a.jsonl
"""
FROM_LILCOM = """python -c "
import featkit, lilcom, numpy
open('a.llc', 'wb').write(lilcom.compress(numpy.ones((3, 2))))
assert numpy.allclose(featkit.open_table('a.jsonl')['a'], 1, atol=0.01)
" """
IN_A_LOADER = """python -c "
import featkit, torch
from featkit.training import AudioDataset, make_loader
stored, front = dict(featkit.read('out.scp')), featkit.FrontEnd()
[batch] = make_loader(AudioDataset('wav.scp', front), batch_size=len(stored))
assert batch['key'] == list(stored)
for rows, length, matrix in zip(*batch['feats'], stored.values()):
    torch.testing.assert_close(rows[:length], torch.from_numpy(matrix))
assert front.module()(torch.zeros(1, 16000)).shape == (1, 98, 80)
" """
ON_TORCH = "featkit fbank --backend torch wav.scp torch.ark"
# For each extra, a command that needs it, and one that uses it.
USES = {
    "torch": [ON_TORCH, f"{ON_TORCH}\n{IN_A_LOADER}"],
    "plot": ["featkit inspect out.scp spk1-utt1 --plot a.png"] * 2,
    "parquet": ["printf PAR1 > a.parquet; featkit fbank a.parquet a.ark", FROM_PARQUET],
    "lilcom": [f"{LILCOM_MANIFEST} featkit convert a.jsonl b.ark", LILCOM_MANIFEST + FROM_LILCOM],
    "cluster": ["featkit fbank --data-dir data/train --scheduler 127.0.0.1:1", ON_A_CLUSTER],
}


def check(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def in_environment(script):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["PATH"] = f"{Path('env/bin').resolve()}:/usr/bin:/bin"
    return subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)


def succeed(script):
    result = in_environment(script)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """The working tree, as a wheel and as a git URL."""
    folder = tmp_path_factory.mktemp("sources")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        check(*git, *step)
    check(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder / "dist", folder)
    return {
        "wheel": next(folder.glob("dist/*.whl")).as_uri(),
        "git": f"git+file://localhost{folder}",
    }


def python(version):
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    home = ROOT / f".tools/python{version}"
    if not (home / "bin/python").exists():
        check(
            program("micromamba"),
            "create",
            "-y",
            "-p",
            home,
            "-c",
            "conda-forge",
            f"python={version}",
        )
    return home / "bin/python"


@pytest.fixture
def install(sources, clips):
    def run(version, source, extras="", pins=()):
        check(python(version), "-m", "venv", "env")
        wanted = f"featkit{f'[{extras}]' if extras else ''} @ {sources[source]}"
        check("env/bin/pip", "install", "--no-compile", wanted, *pins)
        make_data_dir()
        run_the_main_job(clips)
        use_the_lazy_dependencies(clips["spk1-utt1"])
        run_kaldis_programs(clips)

    yield run
    shutil.rmtree("env", ignore_errors=True)  # With torch it is gigabytes.


def run_the_main_job(clips):
    succeed("""featkit fbank wav.scp out.ark out.scp
        featkit inspect out.scp
        featkit pack out.scp pack
        featkit fbank --data-dir data/train --compress""")
    table = read_ark("out.ark")
    for key, samples in clips.items():
        assert_close(table[key], reference_fbank(samples))
    assert_valid("data/train")


def use_the_lazy_dependencies(samples):
    """av, soundfile, soxr and PyYAML: the main job imports none of them."""
    with av.open("a.m4a", "w") as file:  # ALAC is lossless, and libsndfile reads no MP4.
        stream = file.add_stream("alac", rate=16000, layout="mono", format="s16p")
        frame = av.AudioFrame.from_ndarray(samples.astype("i2")[None], "s16p", "mono")
        frame.rate, frame.pts = 16000, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    soundfile.write("a.aiff", samples.astype("i2"), 16000)
    Path("train.yaml").write_text("dataset_conf: {fbank_conf: {num_mel_bins: 40}}")
    succeed("""featkit fbank a.m4a av.ark
        featkit fbank a.aiff soundfile.ark
        featkit fbank --sample-frequency 8000 --allow-downsample --resampler soxr a.aiff soxr.ark
        featkit fbank --model train.yaml a.aiff yaml.ark""")
    halved = soxr.resample(samples.astype("f4"), 16000, 8000)
    expected = {
        "av": reference_fbank(samples),
        "soundfile": reference_fbank(samples),
        "soxr": reference_fbank(halved, 8000, length=200, shift=80, fft_length=256),
        "yaml": reference_fbank(samples, bins=40),
    }
    for name, features in expected.items():
        assert_close(read_ark(f"{name}.ark")["a"], features)


def run_kaldis_programs(clips):
    """As a recipe does, whose PATH has neither featkit nor its Python."""
    succeed("""featkit kaldi --link linked
        export PATH="$PWD/linked"
        compute-fbank-feats --dither=0 scp:wav.scp ark:- | select-feats 0-9 ark:- ark:linked.ark""")
    table = read_ark("linked.ark")
    for key, samples in clips.items():
        assert_close(table[key], reference_fbank(samples, bins=23)[:, :10])


def test_the_declared_pythons_start_where_the_requirement_does():
    assert PROJECT["requires-python"] == f">={OLDEST}"


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_with_no_extra_and_then_without_kaldiio(install, clips, version, source):
    install(version, source)
    for extra, (command, _) in USES.items():
        result = in_environment(command)
        assert result.returncode == 2 and len(result.stderr.splitlines()) == 1
        assert f"pip install '.[{extra}]'" in result.stderr
    succeed("pip uninstall -y kaldiio; rm -r out.ark data/train/data")
    run_the_main_job(clips)


@pytest.mark.parametrize(
    ("extra", "version", "source"),
    [
        ("torch", OLDEST, "wheel"),
        ("plot", NEWEST, "git"),
        ("parquet", NEWEST, "wheel"),
        ("lilcom", OLDEST, "wheel"),
        ("cluster", NEWEST, "wheel"),
    ],
)
def test_with_one_extra(install, extra, version, source):
    install(version, source, extra)
    succeed(USES[extra][1])


def test_the_newest_python_passes_the_tests_of_lossy_audio(install):
    """It gets a later PyAV than the oldest can."""
    install(NEWEST, "wheel", pins=["pytest", "hypothesis"])
    names = " ".join(f"{ROOT}/tests/audio/test_{x}.py" for x in ("ffmpeg", "mp3", "ogg", "opus"))
    succeed(f"pytest -q -p no:cacheprovider -W error::DeprecationWarning {names} >&2")


def test_with_the_oldest_versions_that_are_declared(install):
    extras = PROJECT["optional-dependencies"]
    names = "plot", "cluster", "parquet", "lilcom"
    wanted = [*PROJECT["dependencies"], *(line for name in names for line in extras[name])]
    install(OLDEST, "git", ",".join(names), [line.replace(">=", "==") for line in wanted])
    succeed("\n".join(USES[name][1] for name in names))
