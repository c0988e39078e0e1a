"""What a device is, and what can run on it."""

from spanwise.platform._description import Choice, Description, describe, supports

__all__ = ["Choice", "Description", "describe", "supports"]
