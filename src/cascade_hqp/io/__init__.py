"""Reading and writing images, videos, output directories and caches."""
