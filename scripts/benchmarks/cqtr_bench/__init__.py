"""The parts of `cqtr.py`."""
