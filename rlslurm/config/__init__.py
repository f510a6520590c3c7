"""From TOML files and the command line to resolved settings."""
