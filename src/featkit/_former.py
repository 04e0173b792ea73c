"""The private modules under the names that they once had, with no underscore.

Pickles of tables, datasets, batches and summaries hold those names.
"""

import importlib
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_FORMER = re.compile(
    r"featkit\.(?=(audio|cli|corpus|errors|features|jobs|limits|native|streams|tables)\b)"
    r"|featkit\.training\.(?=(augment|batches|dataset|loader|resumable|sampler)$)"
)


class Importer:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _FORMER.match(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        present = _FORMER.sub(r"\g<0>_", module.__name__, count=1)
        sys.modules[module.__name__] = importlib.import_module(present)
