"""`de.train`: checkpoints."""

from dynamic_embedding.checkpoint.checkpoint import Checkpoint
from dynamic_embedding.checkpoint.manager import CheckpointManager
from dynamic_embedding.errors import CheckpointError

__all__ = ["Checkpoint", "CheckpointError", "CheckpointManager"]
