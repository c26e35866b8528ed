"""Runs a recipe over inputs and stores the result."""
