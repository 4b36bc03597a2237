"""What optimizers of several subjects read off a graph. No optimizer is in this folder."""
