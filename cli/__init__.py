"""The `oracle` command: one thin module a subcommand."""
