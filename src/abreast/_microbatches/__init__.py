"""A ModelParallel call as micro-batches: split tensors over placement, or separate batches."""
