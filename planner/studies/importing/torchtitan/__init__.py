"""torchtitan: its TOML configs, its command line and its logs."""
