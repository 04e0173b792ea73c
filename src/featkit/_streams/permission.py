"""Where a shell command may come from.

A command that the user types as an argument always runs. One that stands inside a file runs only
if that kind of file is trusted, since the file may have been downloaded:

| the command stands in            | the shell's default | --allow-commands | Python's default |
| a wav.scp, an scp, a shard list  | runs                | runs             | refused          |
| a manifest, Parquet, a config    | refused             | runs             | refused          |

`inspect`, `--print-config` and `--no-commands` have Python's default.
"""

from typing import Literal

# True lets any file run commands, "lists" only Kaldi's lists and lists of shards, and False none.
AllowCommands = bool | Literal["lists"]
