class _Logger:
    level = "warning"

    def set_level(self, level):
        if level not in ("internal_error", "error", "warning", "info", "verbose", "debug", "trace"):
            raise KeyError(level)
        self.level = level


logger = _Logger()
