"""Conversion from images to model inputs, and from model outputs to detections."""
