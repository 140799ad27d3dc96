"""Boxes, detections, masks, and the views and tiles of an image."""
