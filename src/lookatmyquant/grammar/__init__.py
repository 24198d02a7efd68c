"""Quantization methods as programs of a few words."""
