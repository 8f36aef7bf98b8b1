"""`de.sync`: the ways in which `GroupSync` reconciles replica groups."""

from dynamic_embedding.sync.scaffold import Scaffold
from dynamic_embedding.sync.strategies import DiLoCo, LocalSGD

__all__ = ["DiLoCo", "LocalSGD", "Scaffold"]
