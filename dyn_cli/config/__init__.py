"""The syntax of settings: command line, variables and YAML."""
