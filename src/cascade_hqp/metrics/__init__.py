"""Average precision and recall."""
