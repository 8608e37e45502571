"""`fenceproof check`: a project's critical kernels, its baseline of accepted findings, and the cache of results."""
