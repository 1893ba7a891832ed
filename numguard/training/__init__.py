"""Guards for the training loop: the step, the data and the optimizer's state."""
