"""A quality measurement finds what a model loses at a lower precision."""
