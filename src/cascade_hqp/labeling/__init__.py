"""Pseudo-labels from any detector: candidate detection, verification and threshold selection."""
