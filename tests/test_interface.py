"""What is public."""

import pkgutil
import subprocess
import sys

import featkit
from featkit import adapters, training


def test_every_other_module_is_plainly_private():
    modules = pkgutil.iter_modules([*featkit.__path__, *training.__path__, *adapters.__path__])
    assert [module.name for module in modules if not module.name.startswith("_")] == [
        "adapters",
        "training",
    ]
    for package in (featkit, training, adapters):
        assert [name for name in dir(package) if name[0] != "_"] == sorted(package.__all__)


def test_importing_featkit_installs_no_import_hook():
    script = (
        "import sys; hooks = lambda: [*sys.meta_path, *sys.path_hooks]; before = hooks(); "
        "import featkit, featkit.training; [getattr(featkit, name) for name in featkit.__all__]; "
        "print([hook for hook in hooks() if hook not in before])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
