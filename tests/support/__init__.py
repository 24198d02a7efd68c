"""Tiny models, and llama.cpp as an oracle."""
