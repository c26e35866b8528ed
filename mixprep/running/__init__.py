"""Runs tasks in this process, in a local pool or on Ray."""
