"""Second opinions. They share the parser and the launch with the fast engine, and none of its semantics."""
