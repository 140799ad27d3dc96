"""The nano model: a small convolutional detector for cameras, phones and browsers."""
