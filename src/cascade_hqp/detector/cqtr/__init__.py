"""Counterfactual Query-Trajectory Reliability: more small objects from a frozen detector."""
