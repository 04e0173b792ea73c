"""The former names of what users keep in pickles.

A pickle names each class and function by its module. Earlier releases left private modules in the
pickles of tables, datasets, batches, summaries and errors, and many of those modules are gone. So
`register` puts a stub for each into `sys.modules`, where `pickle` looks first. A stub imports
nothing until a pickle asks it for a name.

New pickles name only public modules, which tests/test_interface.py checks. So these tables grow
only when a module that an old pickle names is removed. tests/release/test_pickles.py lists those.
"""

import importlib
import sys
from types import ModuleType

# The modules that are gone, without the leading "featkit.". None may exist again under its name.
_FORMER_MODULES = (
    # from before private modules had an underscore
    "audio.base",
    "corpus.declare",
    "errors",
    "features.api",
    "jobs.cmvn",
    "jobs.convert",
    "jobs.directory",
    "jobs.extract",
    "jobs.inspection",
    "jobs.packing",
    "jobs.request",
    "jobs.slicing",
    "jobs.table_job",
    "streams.commands",
    "tables.api",
    "tables.values",
    "training.augment",
    "training.batches",
    "training.dataset",
    "training.loader",
    "training.sampler",
    # from commit dff7632
    "_corpus.declare",
    "_features.api",
    "_jobs.cmvn",
    "_jobs.convert",
    "_jobs.directory",
    "_jobs.extract",
    "_jobs.inspection",
    "_jobs.packing",
    "_jobs.request",
    "_jobs.slicing",
    "_jobs.table_job",
    "_streams.commands",
    "_tables.values",
    "training._dataset",
    "training._loader",
    # from commit 36994d7
    "_commands.pack.summaries",
    "_commands.parts.summaries",
    "_front_end.audio",
    "_front_end.module",
    "_inputs.corpus",
    "_inputs.reading",
    "_run.summaries",
    "training._audio",
)

# The names that have changed. Any other is looked for in `featkit` and `featkit.training`.
_PRESENT_NAMES = {
    "Policy": ("featkit._tables.formats.base", "ReadPolicy"),  # an argument of a pickled `Table`
    # A private kind of error comes back as the public class that users catch it by.
    "BadAudio": ("featkit", "DataError"),
    "CommandFailed": ("featkit", "DataError"),
    "EntryError": ("featkit", "DataError"),
    "JobError": ("featkit", "DataError"),
    "Objection": ("featkit", "DataError"),
    "Unfit": ("featkit", "DataError"),
    "OptionError": ("featkit", "UsageError"),
}


def register() -> None:
    """Make the former modules importable. `import featkit` calls this, as any such pickle does."""
    for module in _FORMER_MODULES:
        stub = ModuleType(f"featkit.{module}")
        vars(stub)["__getattr__"] = _find
        sys.modules[stub.__name__] = stub


def _find(name: str) -> object:
    if name in _PRESENT_NAMES:
        module, present_name = _PRESENT_NAMES[name]
        return getattr(importlib.import_module(module), present_name)
    # Tools that go through `sys.modules` ask for names such as __file__, and must import nothing.
    if not name.startswith("_"):
        for package in map(importlib.import_module, ("featkit", "featkit.training")):
            if hasattr(package, name):
                return getattr(package, name)
    raise AttributeError(name)
