"""Reruns the tables of the Cascade HQP-DETR paper: `python -m scripts.paper --help`."""
