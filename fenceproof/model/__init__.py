"""Memory models: which fences join which proxies, and how each contested pattern is judged."""

from fenceproof.model.rules import Bridge, Model, Ruling, load_model

__all__ = ["Bridge", "Model", "Ruling", "load_model"]
