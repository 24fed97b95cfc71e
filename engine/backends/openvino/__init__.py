"""The OpenVINO backend, which runs on processors and on Intel's GPUs and NPUs."""
