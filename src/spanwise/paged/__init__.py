"""Attention over paged K and V caches, for serving models with MHA, GQA or MQA."""
