"""Where epochs begin and end, for callers that take `len()` batches or never name the epoch."""

import copy
import itertools
import json
import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset, random_split

from featkit import FrontEnd
from featkit.training import AudioDataset, BatchSampler, FeatureDataset, make_loader
from tests.support.files import ROOT, store

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes).*")

WORKERS = {
    "none": {},
    "forked": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def jittered(features, rng):
    return features + rng.random()


def augmented(**options):
    return FeatureDataset("pack", augmentor=jittered, **options)


def keys(batches):
    return [key for batch in batches for key in batch["key"]]


def values(batches):
    return {item["key"]: item["feats"].tobytes() for batch in batches for item in batch}


def values_in(epoch):
    """By plain indexing, with no loader."""
    (dataset := augmented()).set_epoch(epoch)
    return values([[dataset[index] for index in range(len(dataset))]])


@pytest.mark.parametrize("keeps_iterators", [False, True])
@pytest.mark.parametrize(
    "options", [{}, WORKERS["persistent"], {"looped_nominal_epoch": 3}], ids=str
)
def test_taking_len_batches_gives_the_same_epochs_as_a_for_loop(table, options, keeps_iterators):
    plain, counted = (make_loader(augmented(), 5, shuffle=True, **options) for _ in range(2))
    kept = []
    for epoch in range(3):
        kept = [*kept, iter(counted)]
        assert keys(itertools.islice(kept[-1], len(counted))) == keys(plain)
        if not keeps_iterators:
            kept.clear()
            assert (counted.epoch, counted.position) == (epoch + 1, 0)


@pytest.mark.parametrize("mode", ["valid", "test", "infer"])
def test_a_loader_for_evaluation_starts_from_its_beginning_unless_it_resumes(table, mode):
    loader = make_loader(Subset(FeatureDataset("pack", mode=mode), range(23)), 5)
    next(iter(loader))
    state = loader.state_dict()
    assert keys(loader) == keys(loader) == list(table)
    loader.load_state_dict(state)
    assert (keys(loader), keys(loader)) == (list(table)[5:], list(table))


def test_set_epoch_starts_that_epoch_but_does_not_undo_a_loaded_state(table):
    loader = make_loader(augmented(), 5, shuffle=True)
    epochs = [keys(loader) for _ in range(3)]
    loader.set_epoch(1)
    assert next(iter(loader))["key"] == epochs[1][:5]
    state = loader.state_dict()
    loader.set_epoch(1)
    assert keys(loader) == epochs[1]
    for asked, expected in {1: epochs[1][5:], 2: epochs[2]}.items():
        loader.load_state_dict(state)
        loader.set_epoch(asked)
        assert keys(loader) == expected


@pytest.mark.parametrize("ranks", [1, 3])
def test_with_max_frames_every_epoch_has_equally_many_batches(ranks):
    lengths = np.random.default_rng(0).integers(90, 130, 500)
    options = {"max_frames": 440, "lengths": lengths, "shuffle": True, "world_size": ranks}
    samplers = [BatchSampler(range(500), rank=rank, **options) for rank in range(ranks)]
    count = len(samplers[0])
    for _ in range(40):
        shares = [list(sampler) for sampler in samplers]
        assert [len(share) for share in shares] == [count] * ranks
        batches = [*itertools.chain(*shares)]
        assert sorted(itertools.chain(*batches)) == list(range(500))
        assert max(lengths[batch].max() * len(batch) for batch in batches) <= 440


@pytest.mark.parametrize("name", ["loader-state-v2-frames.json", "loader-state-v3.json"])
def test_a_run_with_max_frames_keeps_the_batches_of_the_version_that_began_it(name):
    def loader():
        lengths = [100 + n * 7 % 13 for n in range(60)]
        options = {"max_frames": 425, "lengths": lengths, "shuffle": True, "collate_fn": list}
        return make_loader(range(60), **options)

    stored = json.loads((ROOT / "tests/data" / name).read_text())
    (first := loader()).load_state_dict(stored["state"])
    (second := loader()).load_state_dict(first.state_dict())
    assert [list(second), list(second)] == stored["batches_to_come"]


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: ConcatDataset([x])], ids=["own", "wrapped"]
)
@pytest.mark.parametrize("workers", WORKERS)
def test_each_pass_of_a_data_loader_is_the_next_epoch(table, workers, wrap):
    dataset = augmented()
    loader = DataLoader(wrap(dataset), 4, shuffle=True, collate_fn=list, **WORKERS[workers])
    assert not values_in(0).items() & values_in(1).items()
    for epoch in range(3):
        torch.manual_seed(0)  # Then not even the workers' seeds tell the passes apart.
        assert values(loader) == values_in(epoch)
    for told, expected in [(7, 7), (7, 7), (None, 7), (2, 2)]:
        if told:
            dataset.set_epoch(told)
        assert values(loader) == values_in(expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_persistent", [False, True])
def test_spawned_workers_count_the_passes_too(clips, is_persistent):
    dataset, direct = (AudioDataset("wav.scp", FrontEnd(), gain=(-9, 9)) for _ in range(2))
    options = {"multiprocessing_context": "spawn", "persistent_workers": is_persistent}
    loader = DataLoader(dataset, 2, collate_fn=list, num_workers=1, **options)
    for epoch in range(2):
        direct.set_epoch(epoch)
        assert values(loader) == values([direct])


@pytest.mark.slow
def test_a_loader_can_be_given_to_a_spawned_rank(table):
    loader = make_loader(FeatureDataset("pack"), 5, shuffle=True)
    (process := multiprocessing.get_context("spawn").Process(target=list, args=[loader])).start()
    process.join()
    assert process.exitcode == 0


def test_forked_ranks_do_not_count_each_others_passes(table):
    def rank():
        assert [values(loader) for _ in range(2)] == [values_in(1), values_in(2)]

    loader = DataLoader(augmented(), 4, collate_fn=list, num_workers=1)
    values(loader)
    for _ in range(2):
        (process := multiprocessing.get_context("fork").Process(target=rank)).start()
        process.join()
        assert process.exitcode == 0


@pytest.mark.parametrize("make", [make_loader, DataLoader])
@pytest.mark.parametrize("workers", WORKERS)
def test_the_epoch_reaches_a_dataset_that_a_wrapper_hides(table, make, workers):
    class Wrapper:
        def __len__(self):
            return len(hidden)

        def __getitem__(self, index):
            return hidden[index]

    hidden = augmented()
    loader = make(Wrapper(), 4, collate_fn=list, **WORKERS[workers])
    assert [values(loader) for _ in range(2)] == [values_in(0), values_in(1)]


def test_a_dataset_catches_up_with_a_sampler_that_was_told_the_epoch(table):
    sampler = DistributedSampler(dataset := augmented(), 1, 0)
    loader = DataLoader(dataset, 4, sampler=sampler, collate_fn=list)
    sampler.set_epoch(5)
    assert [values(loader) for _ in range(2)] == [values_in(5), values_in(6)]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_batch_sampler_and_its_dataset_are_in_the_same_epoch(clips, workers):
    def dataset():
        return AudioDataset("wav.scp", FrontEnd(), speed=(0.8, 1.25), gain=(-9, 9))

    def in_order(batches):
        return [[*values([batch]).items()] for batch in batches]

    options = {"max_frames": 500, "shuffle": True}
    own = make_loader(dataset(), collate_fn=list, **options)
    epochs = [in_order(own) for _ in range(6)]
    sampler = BatchSampler(served := dataset(), **options)
    loader = DataLoader(served, batch_sampler=sampler, collate_fn=list, **WORKERS[workers])
    assert [in_order(loader) for _ in range(3)] == epochs[:3]
    for epoch in (5, 1):
        sampler.set_epoch(epoch)
        assert in_order(loader) == epochs[epoch]


def test_a_pickle_keeps_the_epoch_and_then_counts_for_itself(table):
    (dataset := FeatureDataset("pack", mixup_epochs=4)).set_epoch(3)
    loader = DataLoader(pickle.loads(pickle.dumps(dataset)), 23, collate_fn=list)
    assert ["mixup" in batch[0] for _ in range(2) for batch in loader] == [True, False]
    assert "mixup" in dataset[0]


def epochs_of(batches):
    """The epochs, of the first 12, whose augmentation these batches have."""
    served = values(batches).items()
    return [epoch for epoch in range(12) if served & values_in(epoch).items()]


@pytest.mark.parametrize("has_sampler", [False, True])
@pytest.mark.parametrize("workers", WORKERS)
def test_a_validation_subset_does_not_use_up_the_training_epochs(table, workers, has_sampler):
    def loader(part):
        batches = {"batch_sampler": BatchSampler(part, 2)} if has_sampler else {"batch_size": 2}
        return DataLoader(part, collate_fn=list, **batches, **WORKERS[workers])

    train, valid = map(loader, random_split(augmented(), [18, 5]))
    list(valid)  # as in Lightning's sanity check
    for epoch in range(3):
        assert (epochs_of(train), epochs_of(valid)) == ([epoch], [epoch + 1])


def test_subsets_of_one_size_count_their_own_passes_behind_a_wrapper(table):
    class Wrapper:
        def __init__(self, subset):
            self.subset = subset

        def __len__(self):
            return len(self.subset)

        def __getitem__(self, index):
            return self.subset[index]

    halves = random_split(augmented(), [11, 11, 1])[:2]
    first, second = (DataLoader(Wrapper(half), 4, collate_fn=list) for half in halves)
    for epoch in range(3):
        assert (epochs_of(first), epochs_of(second)) == ([epoch], [epoch + 1])


@pytest.mark.parametrize("workers", ["none", "forked"])
def test_a_subset_that_is_drawn_anew_for_each_epoch_carries_on_the_count(table, workers):
    dataset, rng = augmented(), np.random.default_rng(0)
    for epoch in range(3):
        subset = Subset(dataset, rng.permutation(23)[: 12 + 3 * epoch])
        assert epochs_of(DataLoader(subset, 4, collate_fn=list, **WORKERS[workers])) == [epoch]


def test_hundreds_of_small_subsets_do_not_disturb_the_count_of_a_large_one(table):
    train = DataLoader(dataset := augmented(), 23, collate_fn=list)
    assert epochs_of(train) == [0]
    for pair in itertools.combinations(range(23), 2):
        list(DataLoader(Subset(dataset, pair), 2, collate_fn=list))
    assert epochs_of(train) == [1]


@pytest.mark.parametrize("workers", WORKERS)
def test_loaders_that_run_side_by_side_each_keep_one_epoch(table, workers):
    dataset = augmented()
    loaders = [DataLoader(dataset, 2, collate_fn=list, **WORKERS[workers]) for _ in range(2)]

    def epochs():
        return sorted(map(epochs_of, zip(*zip(*loaders, strict=True), strict=True)))

    assert [epochs(), epochs()] == [[[0], [1]], [[2], [3]]]
    dataset.set_epoch(9)
    assert epochs() == [[9], [9]]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_peek_by_another_loader_does_not_override_set_epoch(table, workers):
    def peek():
        return next(iter(DataLoader(dataset, collate_fn=list)))

    loader = DataLoader(dataset := augmented(), 4, collate_fn=list, **WORKERS[workers])
    for epoch in range(2):
        dataset.set_epoch(epoch)
        batches = [peek()]
        for batch in loader:
            batches += [batch, peek()]
        assert [epochs_of(batches), epochs_of(batches[::2])] == [[epoch], [epoch]]


def test_an_epoch_that_is_named_once_and_then_repeated_gets_a_warning(table, caplog):
    loader = DataLoader(dataset := augmented(), 23, collate_fn=list)
    dataset.set_epoch(4)
    assert [epochs_of(loader) for _ in range(2)] == [[4], [4]]
    valid = DataLoader(Subset(dataset, [0]), collate_fn=list)
    assert [epochs_of(valid) for _ in range(3)] == [[4], [4], [4]]
    assert not caplog.messages
    assert [epochs_of(loader) for _ in range(2)] == [[4], [4]]
    (message,) = caplog.messages
    assert "Call set_epoch before every epoch" in message


def test_make_loader_does_not_stop_a_data_loader_from_counting(table):
    list(make_loader(dataset := augmented(), 23))
    assert [epochs_of(DataLoader(dataset, 23, collate_fn=list)) for _ in range(2)] == [[0], [1]]


def test_a_dataset_in_a_concatenation_counts_passes_that_did_not_use_it(table):
    order = [0, 23]
    both = ConcatDataset([augmented(), augmented()])
    loader = DataLoader(both, sampler=order, collate_fn=list, **WORKERS["persistent"])
    for epoch in range(3):
        assert [epochs_of([batch]) for batch in loader] == [[epoch], [epoch]]
        order.reverse()


def test_many_datasets_share_a_few_file_descriptors(table):
    many = ConcatDataset([FeatureDataset("a.scp", mixup_epochs=1) for _ in range(60)])
    firsts = range(0, len(many), 23)
    loader = DataLoader(many, 60, sampler=firsts, collate_fn=mixed_count, num_workers=1)
    before = len(os.listdir("/dev/fd"))
    assert [*loader, *loader] == [60, 0]
    assert len(os.listdir("/dev/fd")) - before < 15


def mixed_count(items):
    return sum("mixup" in item for item in items)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_epoch_of_long_records_fits_the_count_with_the_least_excess(ranks, caplog):
    # About one epoch in 100 has a long record, and then needs more than the 103 usual batches.
    sizes = {"short": [10] * 20, "rare": [10] * 1000 + [40] * 10}
    for name, lengths in sizes.items():
        records = {f"{name}{n:04d}": np.zeros((x, 1), "f4") for n, x in enumerate(lengths)}
        store(f"{name}.ark", records, f"{name}.scp")
    dataset = FeatureDataset(["short.scp", "rare.scp"], weights=(1029, 1))
    options = {"max_frames": 100, "shuffle": True, "world_size": ranks}
    samplers = [BatchSampler(dataset, rank=rank, **options) for rank in range(ranks)]
    count = len(samplers[0])
    for epoch in range(300):
        shares = [list(sampler) for sampler in samplers]
        assert [len(share) for share in shares] == [count] * ranks
        batches, lengths = [*itertools.chain(*shares)], dataset.frames
        assert sorted(itertools.chain(*batches)) == list(range(1030)), epoch
        assert max(lengths[batch].max() * len(batch) for batch in batches) <= 110
    assert "a batch may have 110 frames" in caplog.text


def test_a_pickled_sampler_names_no_private_class_and_a_copy_keeps_its_dataset(clips):
    dataset = AudioDataset("wav.scp", FrontEnd(), speed=(0.5, 1, 2))
    sampler = BatchSampler(dataset, max_frames=400, shuffle=True)
    pickled = pickle.dumps(sampler)
    assert b"featkit.training._" not in pickled
    assert list(pickle.loads(pickled)) == list(sampler)

    dataset.set_epoch(5)
    expected = dataset.frames.tolist()
    dataset.set_epoch(0)
    assert dataset.frames.tolist() != expected
    shallow = copy.copy(sampler)
    shallow.set_epoch(5)
    list(shallow)
    assert dataset.frames.tolist() == expected
