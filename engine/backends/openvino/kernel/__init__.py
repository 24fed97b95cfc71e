"""Tokenpace's own integer matrix product, which replaces OpenVINO's for compressed weights on x86 processors."""
