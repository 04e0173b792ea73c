"""Key to matrix, on disk. A format is one module."""
