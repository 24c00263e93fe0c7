"""Where reports go: the history, TensorBoard, pictures and the verdict. None needs a model."""
