"""Chooses among the default plan and the candidates that use a model's structure."""

from bugs2pymc.sampling.planning.planner import Planner, force_candidate

__all__ = ["Planner", "force_candidate"]
