"""The version of Granules."""

VERSION = "0.1.0"
