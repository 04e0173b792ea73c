"""A tiny model under the real Lightning, Accelerate and Trainer. under_frameworks.py trains it."""

import json
import os
import socket
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest

from tests.support.files import wav_bytes, write
from tests.support.oracles import need

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("ranks", [1, 2])]

EPOCHS = 3
TRAIN = [f"train{n:02d}" for n in range(12)]
VALID = [f"valid{n}" for n in range(7)]
UNDAMAGED = VALID[:-1]


@pytest.fixture(autouse=True)
def _corpus(voice):
    for number, key in enumerate(TRAIN + VALID):
        write(f"{key}.wav", wav_bytes(voice[500 * number :][: 4000 + 1700 * (number % 5)]))
    os.truncate(f"{VALID[-1]}.wav", 2000)
    for name, keys in {"train.scp": TRAIN, "valid.scp": VALID}.items():
        write(name, "".join(f"{key} {key}.wav\n" for key in keys))
    write("utt2spk", "".join(f"{key} {'ab'[n % 2]}\n" for n, key in enumerate(TRAIN + VALID)))


def run_ranks(framework, ranks):
    """For each name of a run, what each rank saw."""
    need(framework)
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    env |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    if ranks > 1:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        env |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        env |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    script = Path(__file__).with_name("under_frameworks.py")
    processes = []
    try:
        for rank in range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            command = [sys.executable, script, framework, str(ranks)]
            processes.append(subprocess.Popen(command, env=env | own))
        assert [process.wait(timeout=400) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    each = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [runs[name] for runs in each] for name in each[0]}


def records_of(run, epoch):
    """The key and the checksum of each record that any rank trained on."""
    steps = [step for rank in run for step in rank["steps"] if step["epoch"] == epoch]
    return [pair for step in steps for pair in zip(step["keys"], step["sums"], strict=True)]


def assert_whole_and_new_epochs(run):
    epochs = [records_of(run, epoch) for epoch in range(EPOCHS)]
    orders = [tuple(key for key, _ in records) for records in epochs]
    assert [sorted(order) for order in orders] == [TRAIN] * EPOCHS
    assert len(set(orders)) == EPOCHS
    assert len({pair for records in epochs for pair in records}) == EPOCHS * len(TRAIN)
    assert all(rank["weights"] == run[0]["weights"] for rank in run)


def assert_resumes_exactly(runs):
    for unbroken, resumed in zip(runs["unbroken"], runs["resumed"], strict=True):
        assert len(resumed) >= 2
        for stop, run in resumed:
            assert 0 < stop < len(unbroken["steps"]) and run["steps"] == unbroken["steps"][stop:]
            assert run["weights"] == unbroken["weights"]


def validations_of(run):
    return [sorted(chain(*keys)) for keys in zip(*(x["validated"] for x in run), strict=True)]


def test_lightning(ranks):
    for name in ("librosa", "matplotlib", "transformers"):  # torchmetrics imports them if it can.
        need(name)
    runs = run_ranks("lightning", ranks)
    for name in ("unbroken", "DataLoader", "BatchSampler"):
        assert_whole_and_new_epochs(runs[name])
    assert_resumes_exactly(runs)
    sanity_check, *validations = validations_of(runs["unbroken"])
    assert sanity_check == VALID[: 2 * ranks] and validations == [UNDAMAGED] * EPOCHS

    for whole, limited in zip(runs["unbroken"], runs["limited"], strict=True):
        each = len(whole["steps"]) // EPOCHS
        assert limited["steps"] == [x for n, x in enumerate(whole["steps"]) if n % each < 2]
    assert [set(keys) for keys in validations_of(runs["limited"])[1:]] == [set(UNDAMAGED)] * EPOCHS
    assert ranks == 1 or "Give it rank and world_size" in runs["refusals"][0][0]


def test_accelerate(ranks):
    runs = run_ranks("accelerate", ranks)
    for name in ("unbroken", "DataLoader", "BatchSampler"):
        assert_whole_and_new_epochs(runs[name])
    assert_resumes_exactly(runs)
    assert validations_of(runs["unbroken"]) == [UNDAMAGED] * EPOCHS
    assert "register_for_checkpointing" in runs["refusals"][0][0]
    assert ranks == 1 or "give world_size=1" in runs["refusals"][0][1]


def test_the_trainer_of_transformers(ranks):
    runs = run_ranks("transformers", ranks)
    assert_whole_and_new_epochs(runs["unbroken"])
    assert_resumes_exactly(runs)
    assert validations_of(runs["unbroken"]) == [VALID[:4]] * EPOCHS
    assert runs["PaddedBatch"] == runs["unbroken"]
    assert "remove_unused_columns=False" in runs["refusals"][0][0]
