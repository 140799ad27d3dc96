"""The stages of the training pipeline. Each takes the `TrainingState`, and sets or replaces some of its fields."""
