class RequestError(RuntimeError):
    pass


class EngineDeadError(RuntimeError):
    pass
