import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import featkit
from featkit.training import FeatureDataset, PaddedBatch, SpecAugment, _batch_memory, make_loader
from tests.support.files import ROOT, refused, store, write
from tests.support.oracles import need

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes).*")


def dataset():
    return FeatureDataset(
        "pack", augmentor=SpecAugment(time_share=0.5, freq_width=3), mixup_epochs=2
    )


def facts(batch):
    mixup = batch["mixup"]["feats"].data.tolist() if "mixup" in batch else None
    return batch["key"], batch["feats"].data.tolist(), batch["word_ids"].data.tolist(), mixup


def run_to_epoch(loader, epochs, look=facts):
    """Each batch with its epoch, and the state after it as it would come back from a file."""
    seen = []
    while loader.epoch < epochs:
        seen += [
            ((loader.epoch, look(x)), json.loads(json.dumps(loader.state_dict()))) for x in loader
        ]
    return seen


SETTINGS = {
    "count": lambda: {"batch_size": 6, "shuffle": True},
    "frames": lambda: {"max_frames": 120, "shuffle": True, "drop_last": True},
    "nominal": lambda: {"batch_size": 6, "shuffle": True, "looped_nominal_epoch": 3},
    "sampler": lambda: {"batch_size": 6, "sampler": torch.utils.data.RandomSampler(range(23))},
    "generator": lambda: {
        "batch_size": 6,
        "looped_nominal_epoch": 5,
        "sampler": torch.utils.data.WeightedRandomSampler(
            [1] * 23, 23, generator=torch.Generator()
        ),
    },
    "batch sampler": lambda: {
        "batch_sampler": torch.utils.data.BatchSampler(
            torch.utils.data.DistributedSampler(range(23), 2, 1), 4, False
        )
    },
}


@pytest.mark.parametrize("name", SETTINGS)
def test_after_a_stop_at_any_batch_the_rest_is_that_of_an_unbroken_run(table, name):
    unbroken = run_to_epoch(make_loader(dataset(), num_workers=2, **SETTINGS[name]()), 3)
    batches = [batch for batch, _ in unbroken]
    assert len({str(seen) for _, seen in batches}) == len(batches)
    assert [mixup is None for _, (*_, mixup) in batches] == [epoch == 2 for epoch, _ in batches]
    for stop, (_, state) in enumerate(unbroken, 1):
        resumed = make_loader(dataset(), num_workers=3 * (stop % 5 == 0), **SETTINGS[name]())
        resumed.load_state_dict(state)
        assert [batch for batch, _ in run_to_epoch(resumed, 3)] == batches[stop:]


@pytest.mark.parametrize("count", ["epoch", "position", "lap", "offset"])
@pytest.mark.parametrize(("version", "nominal"), [(1, None), (1, 3), (2, None), (2, 3)])
def test_a_state_with_a_changed_count_is_refused(count, version, nominal):
    loader = make_loader(range(9), 2, collate_fn=list, looped_nominal_epoch=nominal)
    next(iter(loader))
    loader.load_state_dict(state := loader.state_dict() | {"version": version})
    with pytest.raises(ValueError, match="damaged"):
        loader.load_state_dict(state | {count: state[count] ^ 1})


@pytest.mark.parametrize("pack", ["pack-v1", "pack-v2"])
@pytest.mark.parametrize("state", ["loader-state-v1.json", "loader-state-v2.json"])
def test_a_state_of_each_version_resumes(pack, state):
    loader = make_loader(FeatureDataset(ROOT / "tests/data" / pack), batch_size=1, shuffle=True)
    loader.load_state_dict(json.loads((ROOT / "tests/data" / state).read_text()))
    assert (loader.epoch, loader.position) == (1, 1) and [batch["key"] for batch in loader] == [
        ["b/发"]
    ]


class Noisy:
    """A foreign dataset that draws from torch's global generator, and notes what is loaded."""

    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.rand(index + 1), index


@pytest.mark.parametrize(
    "order", [{"shuffle": True}, {"sampler": torch.utils.data.RandomSampler(range(10))}]
)
def test_resuming_loads_no_earlier_batch_and_leaves_the_global_generator_alone(order):
    def look(batch):
        return batch[0].data.tolist(), batch[1].tolist()

    before = torch.get_rng_state()
    unbroken = run_to_epoch(make_loader(Noisy(), 4, num_workers=1, **order), 2, look)
    resumed = make_loader(Noisy(), 4, **order)
    resumed.load_state_dict(unbroken[-2][1])
    assert [look(batch) for batch in resumed] == [unbroken[-1][0][1]]
    assert resumed.dataset.loaded == unbroken[-1][0][1][1]
    assert torch.equal(torch.get_rng_state(), before)


def test_epoch_position_drained_and_reset(table):
    loader = make_loader(
        FeatureDataset("pack"), 10, shuffle=True, num_workers=1, persistent_workers=True
    )
    first = next(iter(loader))["key"]
    assert (len(loader), loader.epoch, loader.position, loader.drained) == (3, 0, 1, False)
    assert sorted(first + [key for batch in loader for key in batch["key"]]) == list(table)
    assert (loader.epoch, loader.position, loader.drained) == (1, 0, True)
    assert next(iter(loader))["key"] != first
    loader.reset()
    assert next(iter(loader))["key"] == first


def test_nominal_epochs_carry_on_where_the_last_one_ended():
    loader = make_loader(range(5), 2, collate_fn=list, looped_nominal_epoch=2)
    assert [list(loader) for _ in range(3)] == [[[0, 1], [2, 3]], [[4], [0, 1]], [[2, 3], [4]]]


def test_a_state_from_other_data_or_settings_is_refused(table):
    state = make_loader(FeatureDataset("pack"), 4).state_dict()
    featkit.pack("pack", "half", dtype="float16")
    for other in (make_loader(FeatureDataset("half"), 4), make_loader(FeatureDataset("pack"), 5)):
        with pytest.raises(ValueError, match="other data"):
            other.load_state_dict(state)


def test_arguments_that_contradict_each_other_are_value_errors(table):
    with pytest.raises(ValueError, match="no shuffle"):
        make_loader(range(3), shuffle=True, sampler=range(3))
    with pytest.raises(ValueError, match="keeps its order"):
        make_loader(FeatureDataset("pack", mode="test"), shuffle=True)
    loader = make_loader(FeatureDataset("pack", mode="infer"), max_frames=60)
    assert [key for batch in loader for key in batch["key"]] == list(table)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_shard_is_an_error_every_time_and_never_a_shorter_epoch(table, workers):
    os.truncate("pack/shard-000002.tar", 600)
    loader = make_loader(FeatureDataset("pack"), 2, num_workers=workers)
    for _ in range(2):
        assert "shard-000002.tar: sp0.9-utt" in refused(list, loader)
    assert loader.epoch == 0


@pytest.mark.slow
def test_spawned_workers(table):
    loader = make_loader(dataset(), 23, num_workers=1, multiprocessing_context="spawn")
    assert facts(*loader) == facts(*make_loader(dataset(), 23))


def test_webdataset_batches_itself_and_has_no_state(table):
    need("webdataset")
    import webdataset

    shards = sorted(map(str, Path("pack").glob("*.tar")))
    source = webdataset.WebDataset(shards, shardshuffle=False).decode().to_tuple("npy", "txt")
    loader = make_loader(source.batched(10, collation_fn=PaddedBatch), looped_nominal_epoch=2)
    assert [[len(batch) for batch in loader] for _ in range(2)] == [[10, 10], [3, 10]]
    with pytest.raises(ValueError, match="state_dict of its own"):
        loader.state_dict()


class Counting(torch.utils.data.IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 4:
            self.at += 1
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_an_iterable_with_a_state_of_its_own_resumes():
    first, second = make_loader(Counting()), make_loader(Counting())
    assert list(itertools.islice(first, 3)) == [1, 2, 3]
    second.load_state_dict(first.state_dict())
    assert (list(second), list(second)) == ([4], [1, 2, 3, 4])


class FailingOnce(torch.utils.data.IterableDataset):
    has_failed = False

    def __iter__(self):
        yield 1
        if not self.has_failed:
            self.has_failed = True
            raise OSError
        yield 2


def test_an_iterable_with_no_state_does_not_start_again_after_an_error():
    loader = make_loader(FailingOnce())
    with pytest.raises(OSError):
        list(loader)
    with pytest.raises(ValueError, match="its first batches again"):
        list(loader)
    loader.reset()
    assert list(loader) == [1, 2]


@pytest.mark.parametrize(
    "change", [{"identity": None}, {"offset": -1}, {"lap": "1"}, {"position": 3}], ids=str
)
def test_a_damaged_state_is_refused(change):
    loader = make_loader(range(9), 2, looped_nominal_epoch=2)
    with pytest.raises(ValueError, match="damaged"):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.slow
def test_two_processes_on_gloo_get_their_own_shares_in_step(table):
    script = """
import json, os, sys, torch, torch.distributed as group
from featkit.training import FeatureDataset, make_loader
meeting = f"file://{os.getcwd()}/meeting"
group.init_process_group("gloo", meeting, rank=int(sys.argv[1]), world_size=2)
keys = []
for batch in make_loader(FeatureDataset("pack"), batch_size=5, shuffle=True):
    group.all_reduce(torch.ones(1))
    keys.append(batch["key"])
print(json.dumps(keys))
"""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    commands = [[sys.executable, write("rank.py", script), str(rank)] for rank in range(2)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=env) for command in commands]
    shares = [json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks]
    assert len(shares[0]) == len(shares[1]) == 3
    assert sorted(key for share in shares for batch in share for key in batch) == list(table)


def test_the_epoch_reaches_a_dataset_inside_torchs_wrappers(table):
    data = torch.utils.data
    loader = make_loader(data.ConcatDataset([data.Subset(dataset(), range(4))]), 4)
    assert ["mixup" in batch for _ in range(3) for batch in loader] == [True, True, False]


def test_a_sampler_with_its_own_randomness_resumes(table):
    class Shuffling:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __iter__(self):
            return iter(self.rng.permutation(23).tolist())

    unbroken = run_to_epoch(make_loader(dataset(), 8, sampler=Shuffling()), 3)
    resumed = make_loader(dataset(), 8, sampler=Shuffling())
    resumed.load_state_dict(unbroken[6][1])
    assert run_to_epoch(resumed, 3) == unbroken[7:]


def test_stop_iteration_in_an_augmentor_does_not_end_the_epoch(table):
    loader = make_loader(FeatureDataset("pack", augmentor=lambda x: next(iter(()))), 4)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader)


def test_a_state_is_refused_for_the_same_keys_with_other_values(table):
    state = make_loader(FeatureDataset("a.scp"), 4).state_dict()
    store("a.ark", {key: matrix + 1 for key, matrix in table.items()}, "a.scp")
    with pytest.raises(ValueError, match="other data"):
        make_loader(FeatureDataset("a.scp"), 4).load_state_dict(state)


@pytest.mark.parametrize("slot_bytes", [2**20, 1500])
def test_batches_that_are_kept_are_never_overwritten(table, slot_bytes, monkeypatch):
    monkeypatch.setattr(_batch_memory, "_SLOT_BYTES", slot_bytes)  # Only some fit the smaller.
    kept = list(make_loader(dataset(), 1, num_workers=2, prefetch_factor=1))
    kept[0]["feats"].data.mul_(1)
    assert list(map(facts, kept)) == list(map(facts, make_loader(dataset(), 1)))
    assert all(torch.is_tensor(batch["label"]) for batch in kept)
