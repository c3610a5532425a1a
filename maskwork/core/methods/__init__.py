"""What is trained: each method is a pure function from a batch to a loss."""
