"""Policies that another framework has trained: ONNX files, and the weights of an MLP. None of this needs torch."""
