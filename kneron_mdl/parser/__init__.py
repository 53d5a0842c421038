"""Model files to and from `Model`."""
