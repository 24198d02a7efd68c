"""Learning an unknown family's GGUF layout from a file that llama.cpp's converter made."""
