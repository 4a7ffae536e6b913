"""What work does a rank have? Parameters, and the shapes, bytes and saved tensors of each op."""
