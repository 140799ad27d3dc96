"""Defaults shared by the command line and the library. This module imports nothing."""

DEFAULT_BATCH_SIZE = 4
DEFAULT_THRESHOLD = 0.5  # For a checkpoint without `score_threshold`.
