"""From the features of a step to a term of the loss."""
