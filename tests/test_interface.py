"""What is public, and what earlier releases left behind."""

import inspect
import io
import pickle
import pkgutil
import subprocess
import sys
import typing

import featkit
from featkit import adapters, training
from tests.release.objects import make_objects
from tests.support.files import CLIPS, ROOT, assert_same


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


# A pickle outlives a release only if it names nothing private. See featkit/_former.py.


def private_names_in_pickle(value):
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("featkit") and "._" in f"{module}.{name}":
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(value))).load()
    return names


def public_names():
    return [getattr(x, name) for x in (featkit, training, adapters) for name in x.__all__]


def with_subclasses(cls):
    return {cls}.union(*map(with_subclasses, cls.__subclasses__()))


def classes_in(annotation, namespace):
    """featkit's classes in a type such as `Iterator["Table"] | None`."""
    if isinstance(annotation, str):  # It is defined further down, or it is another package's.
        annotation = namespace.get(annotation)
    found = {cls for x in typing.get_args(annotation) for cls in classes_in(x, namespace)}
    is_ours = isinstance(annotation, type) and annotation.__module__.startswith("featkit")
    return found | {annotation} if is_ours else found


def public_classes():
    """Those in `__all__`, and those that a public function or method says that it returns."""
    classes, to_visit = set(), public_names()
    while to_visit:
        value = to_visit.pop()
        if not isinstance(value, type):
            function = inspect.unwrap(value)
            to_visit += classes_in(function.__annotations__.get("return"), function.__globals__)
        elif value not in classes:
            classes.add(value)
            methods = inspect.getmembers(value, inspect.isfunction)
            to_visit += [method for name, method in methods if not name.startswith("_")]
            if value.__name__.endswith("Summary"):  # A job may return a more specific one.
                to_visit += with_subclasses(value)
    return classes


def test_public_functions_and_classes_are_pickled_by_public_names():
    classes = public_classes()
    assert {"Table", "WritableTable", "PartsSummary"} <= {cls.__name__ for cls in classes}
    assert not private_names_in_pickle([*public_names(), *classes])


def test_errors_of_every_kind_are_pickled_by_public_names():
    public_names()  # This imports the modules that define them.
    errors = [cls("what", "hint") for cls in with_subclasses(featkit.FeatkitError)]
    assert not private_names_in_pickle(errors)


def test_the_objects_that_users_keep_are_pickled_by_public_names():
    kept = make_objects(CLIPS)
    front = featkit.FrontEnd("wenet", then="add-deltas")
    kept["front end"] = front
    kept["audio dataset"] = training.AudioDataset("clips", front)
    kept["more summaries"] = [
        featkit.extract_mfcc("data/wav.scp", "parts.JOB.ark", "parts.scp", parts=2, jobs=1),
        featkit.compute_vad("parts.scp", "vad.ark"),
    ]
    private = {name: private_names_in_pickle(value) for name, value in kept.items()}
    assert not {name: names for name, names in private.items() if names}
