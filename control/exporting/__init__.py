"""An agent or an encoder as one ONNX file."""
