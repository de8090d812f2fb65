"""The version, here so that a source tree knows it without being installed."""

__version__ = "0.3.0"
