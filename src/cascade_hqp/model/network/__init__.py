"""The network's modules."""
