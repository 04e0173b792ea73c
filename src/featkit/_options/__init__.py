"""How options are declared and parsed, and the options that all jobs share.

Nothing here imports NumPy, so that `featkit --help` starts quickly.
"""
