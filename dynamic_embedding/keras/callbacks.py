"""`de.keras.callbacks`."""

from dynamic_embedding.keras_layers.metric_average import MetricAverage
from dynamic_embedding.keras_layers.model_checkpoint import ModelCheckpoint

__all__ = ["MetricAverage", "ModelCheckpoint"]
