"""From a corpus's clips to features: the compute stage, and what a job records about its output.

The commands, the parts and the datasets all compute through `extractor.py`.
"""
