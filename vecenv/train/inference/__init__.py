"""A trained policy outside the trainer: as an Agent, or as an ONNX file."""
