"""Commands that check a machine, a model or an engine without serving it."""
