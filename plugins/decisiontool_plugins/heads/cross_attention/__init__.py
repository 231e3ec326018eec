"""The `candidate` head, whose options attend to the tokens of a state."""
