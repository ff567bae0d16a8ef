class Refusal(RuntimeError):
    """One line, because a ModelDeployment's status quotes the last line of a worker that stopped."""

    def __init__(self, kernel: str, reason: str) -> None:
        super().__init__(kernel, reason)

    def __str__(self) -> str:
        kernel, reason = self.args
        return " ".join(f"The kernel {kernel} cannot be used: {reason.rstrip('.')}.".split())
