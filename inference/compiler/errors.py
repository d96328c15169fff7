"""The one way in which the compiler declines a program."""


class Unsupported(Exception):
    """The program cannot be compiled; the message says why and where. Torch can still run it."""
