"""The modules that pickles of earlier releases name, and where their contents are now.

Each is a stub in `sys.modules`, which `import` looks at before it searches. It loads nothing until
a pickle asks it for a name.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_FORMER = {
    "_corpus": "declare",
    "_jobs": "cmvn convert directory extract inspection packing request slicing table_job",
}
_HOMES = {
    "DirectorySummary": "featkit._commands.parts.summaries",
    "SliceSummary": "featkit._commands.slice",
    "OptionError": "featkit._options.declare",
    "Summary": "featkit._run.summaries",
    "TableSummary": "featkit._run.summaries",
}


def _find(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(importlib.import_module(_HOMES.get(name, "featkit")), name)


def register() -> None:
    for package, modules in _FORMER.items():
        for name in (package, *(f"{package}.{module}" for module in modules.split())):
            sys.modules[f"featkit.{name}"] = stub = ModuleType(f"featkit.{name}")
            vars(stub)["__getattr__"] = _find
