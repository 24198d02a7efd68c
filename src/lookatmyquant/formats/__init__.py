"""Reading and writing model files. Nothing is imported here, so that inspecting a file does not load torch."""
