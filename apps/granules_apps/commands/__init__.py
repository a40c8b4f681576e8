"""The command line: a module for each subcommand. Nodes import nothing from here."""
