"""The command line: flags, progress and messages. A module for each command."""

import gc

# Imports and lists make many objects and no garbage. Looking for it is wasted time.
gc.set_threshold(100_000)
