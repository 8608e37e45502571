- id: fenceproof
  name: fenceproof
  description: Prove the synchronization of the kernels that fenceproof.toml or pyproject.toml lists.
  entry: fenceproof check
  language: python
  # A header or a spec can change any kernel, so all are checked; the cache skips those that did not change.
  pass_filenames: false
  files: \.(cu|cuh|h|hh|hpp|hxx|inc|inl|ptx|toml|json|py)$
