"""A local web page on which a user labels images while a detector learns from them.

Only `models.py` imports PyTorch, and without `--model` it loads in the background, so the page appears at once.
"""
