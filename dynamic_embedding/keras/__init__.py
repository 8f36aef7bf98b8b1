"""`de.keras`: what mirrors Keras's own modules."""

from dynamic_embedding.keras import callbacks, layers, models, optimizers

__all__ = ["callbacks", "layers", "models", "optimizers"]
