"""Embedding tables that grow with the ids they see, sharded over Horovod ranks."""

# First, so that under another TensorFlow the error is the one that says how to rebuild.
from dynamic_embedding import native  # noqa: F401

# isort: split
from dynamic_embedding import data, keras, train
from dynamic_embedding.config import FeatureConfig, TableConfig
from dynamic_embedding.job import init, rank, size
from dynamic_embedding.optimizer import DynamicEmbeddingOptimizer
from dynamic_embedding.table import Variable

__version__ = "0.1.0"
__all__ = [
    "DynamicEmbeddingOptimizer",
    "FeatureConfig",
    "TableConfig",
    "Variable",
    "data",
    "init",
    "keras",
    "rank",
    "size",
    "train",
]
