"""From label files to a class for each pixel."""
