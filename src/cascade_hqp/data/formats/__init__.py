"""One file for each format of labels or results."""
