"""The version of Granules."""

VERSION = "0.2.0"
