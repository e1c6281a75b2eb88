"""Writes a saved model as one ONNX file, which goes from the study's columns to those of `predict`."""

from fedstudy.export.onnx_models.onnx_file import write_onnx

__all__ = ["write_onnx"]
