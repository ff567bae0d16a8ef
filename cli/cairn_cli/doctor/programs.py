"""Running the user's own programs."""

import subprocess

from cairn_cli.doctor.report import CannotTell

_MAX_QUOTED = 400


class ProgramFailed(CannotTell):
    def __init__(self, name: str, result: subprocess.CompletedProcess[str]) -> None:
        # kubectl ends with a line of its own after that of the command that it ran. nvidia-smi fails on stdout.
        lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
        lines = [line for line in lines if not line.startswith("command terminated with exit code")]
        super().__init__(f"{name} exited with {result.returncode}: {''.join(lines[-1:])[:_MAX_QUOTED]}")
        self.stdout, self.stderr = result.stdout, result.stderr


def output_of(*command: str, given: str = "", timeout_s: int = 60) -> str:
    try:
        result = subprocess.run(
            command, input=given, capture_output=True, text=True, errors="replace", timeout=timeout_s, check=False
        )
    except FileNotFoundError as error:
        raise CannotTell(f"There is no `{command[0]}` command on PATH.") from error
    except subprocess.TimeoutExpired as error:
        raise CannotTell(f"{command[0]} did not end within {timeout_s} s.") from error
    if result.returncode:
        raise ProgramFailed(command[0], result)
    return result.stdout
