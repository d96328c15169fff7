"""The way in which the compiler declines a program."""


class Unsupported(Exception):
    """The program cannot be compiled; the message says why and where. Torch can still run it."""


class Mismatch(Unsupported):
    """The compiled code did not give torch's result at the points that were tried."""
