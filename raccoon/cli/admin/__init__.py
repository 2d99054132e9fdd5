"""The subcommands of `raccoon`. Each has `build_parser()`, and `execute(options)` that returns the exit status."""
