"""Folders that mlx-lm itself writes, and its own reading of them."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch


def mlx():
    """mlx.core and mlx_lm. MLX has no build for Windows."""
    if not os.environ.get("CI"):
        pytest.importorskip("mlx.core")
    with mock.patch("resource.setrlimit"):  # importing it would lower this process's limit on open files for good
        import mlx.core as mx
        import mlx_lm
    mx.disable_compile()  # which needs a C++ compiler
    return mx, mlx_lm


def save_mlx(folder: Path, model: Path, **settings) -> Path:
    """`settings` are those of `mlx_lm.convert`."""
    mlx()[1].convert(str(model), folder, quantize=True, **settings)
    return folder


def decoded_by_mlx(folder: Path):
    """Its model, in float32."""
    mx, mlx_lm = mlx()
    model = mlx_lm.utils.dequantize_model(mlx_lm.utils.load_model(folder)[0])
    model.set_dtype(mx.float32)
    return model


def as_torch(array) -> torch.Tensor:
    return torch.from_dlpack(array.astype(mlx()[0].float32)).clone()
