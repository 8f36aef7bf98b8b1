"""`de.data`: input pipelines on several ranks."""

from dynamic_embedding.alignment import align

__all__ = ["align"]
