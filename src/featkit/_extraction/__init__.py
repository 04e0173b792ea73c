"""From a corpus's clips to features: the compute stage, and what a job records about its output.

The commands and the parts compute through `extractor.py`. A dataset reads its clips through it,
and runs the same pipeline straight into its padded batch.
"""
