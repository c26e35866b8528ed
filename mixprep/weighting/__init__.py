"""Policies that change the weights of sources during training."""
