"""Tokenpace's integer matrix multiplication, which replaces OpenVINO's for quantised weights on x86 processors."""
