import os
import subprocess

import pytest

from tests.support.backends import need
from tests.support.files import CLIPS, ROOT, environment


@pytest.mark.slow
def test_a_killed_training_run_ends_with_the_weights_of_an_unbroken_one():
    need("torch")
    import torch

    def start(folder, workers):
        command = [
            ROOT / "recipes/train/run.sh",
            CLIPS,
            folder,
            "--epochs=40",
            f"--workers={workers}",
        ]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment())

    assert "held-out accuracy" in start("unbroken", 0).communicate()[0]
    with start("broken", 1) as killed:
        next(line for line in killed.stdout if line.startswith("epoch 3 batch 1"))
        killed.kill()
    assert not os.path.exists("broken/model.pt")
    assert start("broken", 0).communicate()[0].startswith("resuming in epoch")
    unbroken, resumed = (torch.load(f"{folder}/model.pt") for folder in ("unbroken", "broken"))
    assert unbroken and all(
        torch.equal(resumed[name], weights) for name, weights in unbroken.items()
    )
