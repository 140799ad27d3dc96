"""A SAM that computes only what boxes need."""
