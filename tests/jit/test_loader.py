import os
import shutil
import subprocess
from pathlib import Path

import pytest

import featkit
from tests.support.data_dirs import edit
from tests.support.files import FEATKIT, run, write

pytestmark = pytest.mark.usefixtures("clips")


def env(cache, **more):
    return os.environ | {"FEATKIT_CACHE_DIR": cache} | more


def test_only_the_first_run_compiles_and_says_so():
    assert run("fbank", "wav.scp", "a.ark", env=env("cache")).stderr.count("compiling") == 1
    assert "compiling" not in run("fbank", "wav.scp", "b.ark", env=env("cache")).stderr
    assert Path("a.ark").read_bytes() == Path("b.ark").read_bytes()


def test_a_damaged_cache_is_compiled_again():
    expected = run("fbank", "wav.scp", "-", env=env("cache")).stdout
    for path in Path("cache").iterdir():
        os.truncate(path, path.stat().st_size // 2)
    assert run("fbank", "wav.scp", "-", env=env("cache")).stdout == expected


def test_an_unwritable_cache_warns_once_and_the_job_runs():
    # Under a file, not even root can make a folder.
    result = run("fbank", "wav.scp", "-", env=env(f"{write('file', '')}/cache"))
    assert result.stderr.count("Set FEATKIT_CACHE_DIR") == 1
    assert result.stdout == run("fbank", "wav.scp", "-").stdout


@pytest.mark.slow
def test_sixteen_runs_may_fill_an_empty_cache_at_once():
    commands = [[FEATKIT, "fbank", "wav.scp", f"{i}.ark"] for i in range(16)]
    children = [subprocess.Popen(command, env=env("cache")) for command in commands]
    assert [child.wait(120) for child in children] == [0] * 16
    expected = run("fbank", "wav.scp", "-").stdout
    assert all(Path(f"{i}.ark").read_bytes() == expected for i in range(16))


def test_an_unknown_processor_is_refused():
    result = run("fbank", "wav.scp", "a.ark", env=env("cache", FEATKIT_CPU="z80"), status=2)
    assert "generic" in result.stderr


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        ("_engines/dither", "MIX_1 = 2146121005", "MIX_1 = 2146121007"),
        ("_engines/constants", "2.0**-23", "2.0**23"),
    ],
)
def test_an_upgrade_of_any_module_never_loads_stale_code(module, old, new):
    shutil.copytree(Path(featkit.__file__).parent, "new/featkit")
    command = "fbank", "--dither=1", "wav.scp", "-"
    before = run(*command, env=env("cache", PYTHONPATH="new")).stdout
    edit(f"new/featkit/{module}.py", old, new)
    after = run(*command, env=env("cache", PYTHONPATH="new")).stdout
    assert before != after == run(*command, env=env("empty", PYTHONPATH="new")).stdout
