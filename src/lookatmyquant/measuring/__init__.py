"""The damage that each option does to each piece."""
