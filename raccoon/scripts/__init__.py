"""Job scripts written for other batch systems: their directives, output names and variables."""
