"""What every example shares: its command line, its error messages and its pictures."""

import argparse
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

plt.switch_backend("agg")
plt.rcParams["text.parse_math"] = False  # labels come from users' files and may hold dollar signs


def parser(description: str, data_help: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("data", nargs="?", type=Path, help=data_help)
    options.add_argument("--output", type=Path, default=Path("output"), help="folder for results")
    options.add_argument("--seed", type=int, default=0)
    return options


def run(main: Callable[[], None]) -> None:
    """Run an example, ending with one line and no traceback if the input is bad."""
    sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal shows every word
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(record=True) as caught:
        figure.savefig(path, dpi=110, bbox_inches="tight")
    plt.close(figure)
    # Matplotlib warns once for each character that its font lacks.
    notes = dict.fromkeys(
        "its font lacks some characters: set font.family in a matplotlibrc file"
        if re.match("Glyph |Matplotlib currently does not support", str(warning.message))
        else str(warning.message)
        for warning in caught
    )
    print(f"Saved {path}", *notes, sep="; ")


def save_losses(losses: np.ndarray, title: str, path: Path) -> None:
    figure, axis = plt.subplots(figsize=(6, 3.5))
    axis.plot(losses, linewidth=0.7)
    axis.set(title=title, xlabel="step", ylabel="negative ELBO")
    save(figure, path)
