"""Damages without measuring: from a prior, or from the profile of a model of the same shapes."""
