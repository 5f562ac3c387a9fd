"""The `hccl4py` command and its subcommands."""
