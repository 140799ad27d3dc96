"""Training on top of the Transformers `Trainer`."""
