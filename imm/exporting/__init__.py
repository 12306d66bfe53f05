"""A whole model as one graph, for ONNX Runtime or plain PyTorch."""
