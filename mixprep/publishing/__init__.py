"""`mixprep push`: the files of a dataset on the Hub, its card, and the commit that switches to them."""
