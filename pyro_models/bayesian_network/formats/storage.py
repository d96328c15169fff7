"""The bytes of a network file, gzipped if its name says so, up to a limit."""

import gzip
import zlib
from pathlib import Path

from pyro_models.bayesian_network.formats.draft import CUT_OFF, file_error
from pyro_models.bayesian_network.variables import NetworkError

MAX_BYTES = 256 * 2**20


def load(path: Path) -> bytes:
    chunks: list[bytes] = []
    size = 0
    try:
        with gzip.open(path) if _is_gzipped(path) else path.open("rb") as file:
            while chunk := file.read1(2**16):
                chunks.append(chunk)
                size += len(chunk)
                if size > MAX_BYTES:
                    raise NetworkError(f"{path}: {_too_large()}")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        line = 1 + sum(chunk.count(b"\n") for chunk in chunks)
        remedy = CUT_OFF if size else f"If it is not gzipped, drop .gz from its name. {CUT_OFF}"
        raise file_error(str(path), line, f"cannot unpack the file ({error}). {remedy}") from None
    return b"".join(chunks)


def pack(text: str, path: Path) -> bytes:
    try:
        data = text.encode()
    except UnicodeEncodeError as error:
        nearby = text[max(error.start - 20, 0) : error.end + 20]
        raise NetworkError(f"{nearby!r} is not valid Unicode. Change that text.") from None
    if len(data) > MAX_BYTES:
        raise NetworkError(_too_large())
    # Without a time stamp, the same network gives the same bytes.
    return gzip.compress(data, compresslevel=6, mtime=0) if _is_gzipped(path) else data


def _is_gzipped(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def _too_large() -> str:
    return f"the text is over the limit of {MAX_BYTES >> 20} MiB. Build so large a network in code."
