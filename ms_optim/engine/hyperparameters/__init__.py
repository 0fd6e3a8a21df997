"""One table of each group's rate, decay and rule's hyperparameters, and the views of it."""
