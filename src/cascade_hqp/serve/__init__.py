"""A `Detector` behind HTTP, and inside labelling tools."""
