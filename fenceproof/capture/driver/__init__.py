"""Records the launches of any program on a GPU, where it calls the CUDA driver."""
