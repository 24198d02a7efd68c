"""Reading and writing model files.

`write` has gguf_layout, write_gguf and convert; `read` has read_weights; `inspection` has inspect_gguf.
`split` opens and writes a file in parts, and `matching` finds the layout of a family from a `base`.
Nothing is imported here, so that inspecting a file does not load torch.
"""
