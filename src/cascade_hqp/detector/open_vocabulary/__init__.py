"""Open-vocabulary detectors that turn class phrases into boxes."""
