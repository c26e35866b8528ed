"""Plans the steps of a training run from the lengths of rows, and stores them beside the dataset."""
