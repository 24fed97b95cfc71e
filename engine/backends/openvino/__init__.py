"""The OpenVINO backend runs models on processors and on Intel's GPUs and NPUs."""
