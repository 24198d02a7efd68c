"""How far a file is from the original model."""
