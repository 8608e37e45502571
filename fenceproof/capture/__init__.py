"""Takes kernels and their launches from the user's own program. Every child process imports this, so it is empty."""
