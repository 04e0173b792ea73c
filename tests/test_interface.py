"""What is public, and what earlier releases left behind."""

import pickle
import pkgutil
import subprocess
import sys

import featkit
from featkit import adapters, training
from tests.support.files import ROOT, assert_same


def test_every_other_module_is_plainly_private():
    modules = pkgutil.iter_modules([*featkit.__path__, *training.__path__, *adapters.__path__])
    assert [module.name for module in modules if not module.name.startswith("_")] == [
        "adapters",
        "training",
    ]
    for package in (featkit, training, adapters):
        assert [name for name in dir(package) if name[0] != "_"] == sorted(package.__all__)


def test_objects_that_the_first_release_pickled_still_load(feats):
    stored = pickle.loads((ROOT / "tests/data/objects-0.1.0.pkl").read_bytes())
    assert_same(stored["table"], feats)
    assert type(stored["dataset"]) is training.FeatureDataset
    assert stored["dataset"][0]["feats"].shape == feats["spk1-utt1"].shape
    assert stored["batch"]["x"].data.tolist() == [[1, 2]] and stored["summary"].utterances == 4
    assert type(stored["error"]) is featkit.DataError


def test_importing_featkit_installs_no_import_hook():
    script = (
        "import sys; hooks = lambda: [*sys.meta_path, *sys.path_hooks]; before = hooks(); "
        "import featkit, featkit.training; [getattr(featkit, name) for name in featkit.__all__]; "
        "print([hook for hook in hooks() if hook not in before])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
