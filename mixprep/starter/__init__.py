"""A first config, with data to run it on."""
