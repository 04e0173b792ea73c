"""A real Dask scheduler and workers, on loopback, started in another folder."""

import os
import shutil
import signal
import socket
import subprocess
import uuid
from pathlib import Path

import pytest

import featkit
from featkit._frontend import backends
from featkit._frontend.kinds import FbankOptions
from featkit._parts import extraction, workers
from tests.support.backends import need
from tests.support.dask import dask_cluster
from tests.support.data_dirs import assert_valid, edit, make_data_dir, read_list, stored_bytes
from tests.support.files import FEATKIT, ROOT, run, wait_until, write


@pytest.fixture
def dask(tmp_path_factory):
    need("distributed")
    with dask_cluster(tmp_path_factory.mktemp("dask"), workers=2) as started:
        yield started


@pytest.mark.slow
def test_a_cluster_gives_the_bytes_of_one_machine_though_a_worker_is_killed(dask):
    address, processes = dask
    data, flags = make_data_dir(segments=2), {"allow_commands": True, "dither": 1, "parts": 6}
    # The first time, one command kills its own worker, in mid-part, and another is itself killed.
    once = "if mkdir {0} 2>/dev/null; then kill -9 {1}; fi; cat audio/{2}.wav |"
    edit(data / "wav.scp", "audio/b-005.wav", once.format("worker", "$PPID", "b-005"))
    edit(data / "wav.scp", "audio/c-009.wav", once.format("command", "$$", "c-009"))
    calls = []
    summary = featkit.extract_data_dir(
        data, scheduler=address, progress=lambda *call: calls.append(call), **flags
    )
    assert sorted(worker.poll() or 0 for worker in processes) == [-signal.SIGKILL, 0]
    assert Path("command").exists() and (summary.utterances, summary.parts_made) == (24, 6)
    assert calls[0] == (0, 24) and calls[-1] == (24, 24) and calls == sorted(set(calls))
    assert_valid(data)
    assert not list(data.rglob("*featkit-tmp"))
    on_cluster = stored_bytes(data)
    assert featkit.extract_data_dir(data, **flags).parts_made == 2  # those with such commands
    shutil.rmtree(data / "data")
    featkit.extract_data_dir(data, **flags)
    assert on_cluster == stored_bytes(data)

    # The task of an interrupted run commits nothing.
    gate = "mkdir held; until test -d go; do sleep 0.02; done; cat audio/a-001.wav |"
    edit(data / "wav.scp", "audio/a-001.wav", gate)
    command = [FEATKIT, "fbank", "--data-dir", data, "--dither=1", "--scheduler", address]
    with subprocess.Popen(command) as interrupted:
        wait_until(Path("held").exists)
        interrupted.terminate()
    os.mkdir("go")
    wait_until(lambda: not list(data.rglob("*featkit-tmp")))
    assert on_cluster == stored_bytes(data)

    # A worker's complaints reach the user, and the limit is the directory's.
    for key in ("a-000", "c-011"):
        write(f"audio/{key}.wav", Path(f"audio/{key}.wav").read_bytes()[:999])
    command = "fbank", "--data-dir", data, "--scheduler", address, "--num-mel-bins=128"
    assert "more than the 3 that" in run(*command, "--skip-bad=3", status=1).stderr
    said = run(*command, "--skip-bad=4", "--num-mel-bins=129").stderr
    assert said.count("cover no FFT bin") == 1 and "20 utterances" in said and "truncated" in said


def test_a_finished_part_is_not_made_again_when_its_worker_dies(dask):
    data = make_data_dir(recordings=24)
    write(
        "script",
        """echo $1 >> runs
        if [ $(wc -l < runs) -ge 20 ] && mkdir once; then echo $1 > once/key; kill -9 $2; fi
        cat $1""",
    )
    lines = (
        f"{key} sh script {path} $PPID |\n" for key, path in read_list(data / "wav.scp").items()
    )
    write(data / "wav.scp", "".join(lines))
    featkit.extract_data_dir(data, scheduler=dask[0], parts=24, allow_commands=True)
    paths = [*map(str, Path("audio").iterdir()), Path("once/key").read_text().strip()]
    assert sorted(Path("runs").read_text().split()) == sorted(paths)


def test_a_scheduler_that_is_not_there_is_one_clear_error(monkeypatch):
    need("distributed")
    monkeypatch.setattr(workers, "_SECONDS_TO_CONNECT", 0.2)
    data = make_data_dir()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{deaf.getsockname()[1]}", "no such://thing"):
            with pytest.raises(featkit.DataError, match="cannot reach a Dask scheduler"):
                featkit.extract_data_dir(data, scheduler=address)


def test_a_worker_takes_a_gpu_however_small_its_part(monkeypatch):
    need("torch")
    from featkit._engines.cuda import devices

    monkeypatch.setattr(backends, "_sees_nvidia_driver", lambda: True)
    monkeypatch.setattr(devices, "why_no_cuda", lambda index: "")
    monkeypatch.setattr(devices, "open_backend", lambda *arguments: "a GPU")
    assert extraction._worker_backend.__wrapped__("auto", "auto", FbankOptions()) == "a GPU"


@pytest.mark.slow
@pytest.mark.only_with("linux")
def test_the_workers_of_a_machine_spread_over_its_cards(clips, tmp_path_factory, monkeypatch):
    need("distributed")
    need("torch")
    from distributed import Client

    from tests.support.cards import pretend

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    with dask_cluster(tmp_path_factory.mktemp("dask"), workers=2) as (address, _):
        with Client(address, set_as_default=False) as client:
            client.run(pretend, 2, machine=uuid.uuid4().hex)
        summary = featkit.extract_fbank("wav.scp", "JOB.ark", "a.scp", parts=4, scheduler=address)
    assert summary.device == "cuda:0 and cuda:1"
