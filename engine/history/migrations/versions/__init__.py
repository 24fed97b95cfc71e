"""One file per format version. A released one never changes."""
