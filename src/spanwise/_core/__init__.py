"""Checks of arguments and facts about dtypes, which every operation shares."""
