"""What every other package depends on: errors, defaults, settings validation and devices."""
