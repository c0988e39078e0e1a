"""Span-masked attention: the public calls, their registered ops and three back ends."""
