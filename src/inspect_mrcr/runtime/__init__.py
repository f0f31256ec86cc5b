"""The Inspect hook and the state that the samples of one run share."""
