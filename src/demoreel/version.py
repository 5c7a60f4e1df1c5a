"""The version of this release, which the build reads too."""

__version__ = "0.4.0"
