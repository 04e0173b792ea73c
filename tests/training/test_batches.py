import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featkit import training
from featkit.training import BatchSampler, PaddedBatch
from tests.support.backends import need

EXAMPLES = [
    {"key": "a", "x": np.ones((3, 2), "f4"), "ids": [1], "n": 4, "fixed": np.arange(2)},
    {"key": "b", "x": np.ones((1, 1), "f4"), "ids": [], "n": 5, "fixed": np.arange(2)},
]


def test_arrays_are_padded_numbers_stacked_and_the_rest_listed():
    batch = PaddedBatch(EXAMPLES, padding_value=-1)
    assert batch["x"].data[1].tolist() == [[1, -1], [-1, -1], [-1, -1]]
    assert batch["x"].lengths.tolist() == [3, 1] and batch["x"].relative_lengths.tolist() == [
        1,
        1 / 3,
    ]
    assert (batch["key"], batch["ids"], batch["n"].tolist()) == (["a", "b"], [[1], []], [4, 5])
    named = PaddedBatch(EXAMPLES, padded_keys=["ids"])
    assert named["ids"].data.tolist() == [[1], [0]] and named["ids"].data.dtype.kind == "i"
    assert named["fixed"].tolist() == [[0, 1], [0, 1]] and isinstance(named["x"], list)
    assert PaddedBatch(EXAMPLES, stack=False)["n"] == [4, 5]


def test_tuples_and_a_padding_function():
    def from_the_left(values):
        return np.array([np.pad(x, (3 - len(x), 0)) for x in values]), np.array(
            list(map(len, values))
        )

    (data, lengths), labels = PaddedBatch(
        [(np.ones(1), 7), (np.ones(2), 8)], padding_func=from_the_left
    )
    assert (data.tolist(), lengths.tolist(), labels.tolist()) == (
        [[0, 0, 1], [0, 1, 1]],
        [1, 2],
        [7, 8],
    )


def test_tensors_move_all_or_by_key_and_are_pinned(monkeypatch):
    need("torch")
    import torch

    examples = [
        example | {"x": torch.tensor(example["x"]), "mixup": example} for example in EXAMPLES
    ]
    batch = PaddedBatch(examples).to("meta", keys=["x"])
    assert batch["x"].data.is_meta and batch["x"].lengths.is_meta and batch["n"].is_cpu
    assert batch.to("meta")["n"].is_meta and batch["mixup"]["x"].data.is_meta
    assert PaddedBatch(examples, device_keys=["n"]).to("meta")["x"].data.is_cpu
    if not torch.cuda.is_available():  # Pinning needs a driver, so here it only leaves a mark.
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor.is_meta)
    assert torch.utils.data._utils.pin_memory.pin_memory(PaddedBatch(examples))[
        "x"
    ].data.is_pinned()


@given(
    lengths=st.lists(st.integers(1, 120), min_size=12, max_size=60),
    sizes=st.sampled_from(
        [{"batch_size": 5}, {"max_frames": 400}, {"max_frames": 300, "batch_size": 4}]
    ),
    world_size=st.integers(1, 4),
    shuffle=st.booleans(),
)
def test_ranks_share_every_record_once_in_equally_many_batches(lengths, sizes, world_size, shuffle):
    options = {"lengths": lengths, "shuffle": shuffle, "world_size": world_size, **sizes}
    shares = [list(BatchSampler(lengths, rank=rank, **options)) for rank in range(world_size)]
    assert len({len(share) for share in shares}) == 1
    batches = [batch for share in shares for batch in share]
    assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) <= sizes.get("batch_size", 99)
        assert len(batch) * max(lengths[i] for i in batch) <= sizes.get("max_frames", 9999)


def test_the_last_short_batch_is_kept_unless_dropped_and_a_long_record_goes_alone():
    assert list(BatchSampler(range(5), 2)) == [[0, 1], [2, 3], [4]]
    assert list(BatchSampler(range(5), 2, drop_last=True)) == [[0, 1], [2, 3]]
    assert list(BatchSampler(range(4), 2, drop_last=True)) == [[0, 1], [2, 3]]
    assert list(BatchSampler(range(3), max_frames=10, lengths=[4, 99, 5])) == [[1], [2, 0]]
    with pytest.raises(ValueError, match="needs the lengths"):
        BatchSampler(range(3), max_frames=10)


def test_bucketing_pads_little_and_changes_with_the_epoch():
    lengths = np.random.default_rng(0).integers(200, 2200, 3000)
    sampler = BatchSampler(lengths, max_frames=38400, lengths=lengths, shuffle=True)
    first = list(sampler)
    assert lengths.sum() / sum(len(rows) * lengths[rows].max() for rows in first) > 0.95
    sampler.set_epoch(1)
    assert len({frozenset(rows) for rows in first} & {frozenset(rows) for rows in sampler}) < 5


def test_drop_last_with_max_frames_warns_that_it_drops_nothing(caplog):
    batches = BatchSampler(range(3), max_frames=20, lengths=[10, 10, 10], drop_last=True)
    assert list(batches) == [[0, 1], [2]] and "drop_last drops nothing" in caplog.text


@pytest.mark.parametrize("name", training.__all__)
def test_a_pickle_names_only_the_public_module(name):
    pickled = pickle.dumps(getattr(training, name), protocol=0)
    assert pickled.startswith(f"cfeatkit.training\n{name}\n".encode())
