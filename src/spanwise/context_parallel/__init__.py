"""Attention over ranks that each hold some of the tokens: who holds what, what travels, and when."""
