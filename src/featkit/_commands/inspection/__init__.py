"""`featkit inspect`: what is in a table or a corpus, and whether it is valid.

`survey` reads all of the input and notes what it sees in `findings`. `directory` checks the lists
of a data directory against each other. `comparison` and `differences` serve `--against`.
"""

# Pickles of the second release, such as one of `partial(featkit.inspect)`, name it in this module.
from featkit._commands.inspection.survey import inspect as inspect
