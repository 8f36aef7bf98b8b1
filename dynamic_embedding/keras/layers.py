"""`de.keras.layers`."""

from dynamic_embedding.keras_layers.collection import EmbeddingCollection
from dynamic_embedding.keras_layers.embedding import Embedding, HvdAllToAllEmbedding

__all__ = ["Embedding", "EmbeddingCollection", "HvdAllToAllEmbedding"]
