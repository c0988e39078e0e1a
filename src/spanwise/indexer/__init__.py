"""The indexer of a sparse model: it scores keys, selects the best for each query, and has a loss to train it by."""
