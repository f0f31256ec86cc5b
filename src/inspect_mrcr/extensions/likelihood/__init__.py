"""`mode=likelihood`: the probability of the answer, with no generation."""
