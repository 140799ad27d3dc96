"""Detection datasets: one schema, and the formats that map to it."""
