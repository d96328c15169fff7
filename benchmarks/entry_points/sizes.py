"""The jobs that are shared with the peers' process, which has no torch."""

DRAWS = 1000
EVIDENCE = {"BP": "LOW", "CVP": "HIGH"}  # in the alarm network


def regression_size(scale: int) -> tuple[int, int]:
    """Rows and groups."""
    return 100 * scale, 5 * scale


def network_cases(scale: int) -> int:
    return 1000 * scale
