"""`de.keras.models`."""

from dynamic_embedding.checkpoint.export import save_model

__all__ = ["save_model"]
