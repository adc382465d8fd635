"""A whole controller, as a file for ONNX Runtime or as C."""
