"""Training of the nano model on true labels, pseudo-labels, mosaics and pasted cut-outs."""
