"""Reading and writing model files.

`write` has gguf_layout, write_gguf and convert; `read` has read_weights; `inspection` has inspect_gguf.
Nothing is imported here, so that inspecting a file does not load torch.
"""
