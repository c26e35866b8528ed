"""Policies that change the weights of sources during training."""

from mixprep.weighting.policy import Policy, make_policy
from mixprep.weighting.schedule import Schedule

__all__ = ["Policy", "Schedule", "make_policy"]
