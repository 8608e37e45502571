"""For each kernel language: the PTX and launch behind its objects, and how to see each one that it compiles."""
