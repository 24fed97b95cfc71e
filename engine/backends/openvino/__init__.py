"""OpenVINO, on processors and on Intel's GPUs and NPUs."""
