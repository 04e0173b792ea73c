"""Bad records under wrappers and in each mode, and datasets of the user's own."""

import os

import pytest
from torch.utils.data import ConcatDataset, DataLoader, Subset

from featkit import FrontEnd, UsageError
from featkit.training import AudioDataset, FeatureDataset, PaddedBatch, make_loader
from tests.support.files import refused

SOUND = ["spk1-utt1", "spk2-utt1", "spk2-utt2"]


class Own(AudioDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


def keys(loader):
    return [batch["key"] for batch in loader]


@pytest.fixture
def damaged(clips):
    os.truncate("clips/spk1-utt2.wav", 9000)
    return lambda kind=AudioDataset, **more: kind("wav.scp", FrontEnd(), skip_bad=1, **more)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: Subset(ConcatDataset([x]), range(4))], ids=["own", "wrapped"]
)
def test_a_worker_reports_skipped_records_through_wrappers_and_repeats_none(damaged, wrap):
    dataset = damaged(Own)
    assert keys(make_loader(wrap(dataset), 4, num_workers=1)) == [SOUND]
    assert list(dataset.skipped) == ["spk1-utt2"]


def test_a_stand_in_comes_from_within_the_subset(damaged):
    assert keys(make_loader(Subset(damaged(), [0, 1]), 1)) == [["spk1-utt1"]] * 2


@pytest.mark.parametrize("mode", ["valid", "test", "infer"])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_evaluation_counts_no_record_twice(damaged, mode, size, ranks):
    dataset = damaged(mode=mode)
    loaders = [make_loader(dataset, size, rank=rank, world_size=ranks) for rank in range(ranks)]
    assert sorted(key for loader in loaders for batch in loader for key in batch["key"]) == SOUND
    assert all(loader.drained for loader in loaders)


@pytest.mark.parametrize("mode", ["valid", "test"])
def test_without_make_loader_no_record_stands_in_for_evaluation_either(damaged, mode):
    dataset = damaged(mode=mode)
    assert [item["key"] for item in dataset] == SOUND
    assert keys(DataLoader(dataset, 2, collate_fn=PaddedBatch)) == [SOUND[:1], SOUND[1:]]
    assert "Use make_loader" in refused(list, DataLoader(dataset, 1, collate_fn=PaddedBatch))


def test_a_subclass_may_filter_its_records_or_fetch_its_own_batches(table):
    class Last(FeatureDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return super().__getitem__(21 + index)

    class Batched(FeatureDataset):
        def __getitems__(self, indices):
            return [self[index] | {"key": "mine"} for index in indices]

    assert keys(make_loader(Last("pack"), 4)) == [list(table)[21:]]
    assert keys(make_loader(Batched("pack", limit=2), 4)) == [["mine", "mine"]]


def test_weights_behind_a_subset_are_refused(table):
    dataset = Subset(FeatureDataset(["pack", "a.scp"], weights=(1, 2)), [0])
    assert "split off" in refused(make_loader, dataset, error=UsageError)


def test_a_world_size_with_no_rank_gets_a_warning(caplog):
    make_loader(range(4), rank=0, world_size=2)
    assert not caplog.text
    make_loader(range(4), world_size=2)
    assert "rank 0's share" in caplog.text


def test_a_batch_that_a_child_has_inherited_is_not_overwritten(table):
    batches = iter(make_loader(FeatureDataset("pack"), 1, num_workers=1))
    batch, (reader, writer) = next(batches), os.pipe()
    if not (child := os.fork()):
        os.read(reader, 1)
        os._exit(int(batch["feats"].data.numpy().tobytes() != table["sp0.9-utt00"].tobytes()))
    del batch
    try:
        assert sum(1 for _ in batches) == 22
    finally:
        os.write(writer, b"x")
        os.close(reader), os.close(writer)
    assert os.waitpid(child, 0)[1] == 0


def test_a_refused_state_names_the_setting_that_differs(clips, noise):
    def loader(front=None, size=2, **more):
        dataset = AudioDataset("wav.scp", front or FrontEnd(), noise="long", **more)
        return make_loader(Subset(dataset, [0, 1, 2]), size)

    def refusal(other):
        return refused(other.load_state_dict, state, error=UsageError)

    loader().load_state_dict(state := loader().state_dict())
    assert "in the front end's window_type" in refusal(loader(FrontEnd(window_type="hamming")))
    assert "in transform" in refusal(loader(transform=lambda x, rate: x))
    assert "in cmvn or then" in refusal(loader(then="add-deltas"))
    assert "in batch_size" in refusal(loader(size=1))
    os.replace("short/short.wav", "long/long.wav")
    assert "in noise" in refusal(loader())
