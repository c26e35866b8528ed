"""Plots of a dataset, and the HTML report that holds them."""
