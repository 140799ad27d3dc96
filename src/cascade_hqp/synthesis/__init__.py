"""Datasets without manual labels: generated images, model-labelled images and pasted cut-outs."""
