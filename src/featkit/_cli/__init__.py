"""The command line: flags, progress and messages. The work itself is in `featkit._commands`.

`main` is the entry point. The commands are in `extract`, `table_commands` and `kaldi`.
Each declares its flags with `flags` and `common_flags`, and calls its function through `running`.
No module that `featkit --help` loads may import NumPy.
"""

import gc

# Imports and lists create many objects and no garbage, so frequent collections only waste time.
gc.set_threshold(100_000)
