"""Markdown tables for the benchmarks' reports."""


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
