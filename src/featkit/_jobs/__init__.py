"""Whole jobs. Each command is a thin shell around one function of this package."""
