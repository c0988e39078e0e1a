"""Whole attention layers in place of those of Transformers' models that have an indexer."""
