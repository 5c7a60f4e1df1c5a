"""Tell AVI and Matroska files from MP4, and check from their first bytes that they are whole."""

from pathlib import PurePosixPath

from demoreel.errors import DamageError
from demoreel.storage.files import SourceFile

MP4, AVI, MATROSKA = "mp4", "avi", "matroska"  # FFmpeg's names. MOV is read as MP4, and WebM as Matroska.
_BY_SUFFIX = {".avi": AVI, ".mkv": MATROSKA, ".webm": MATROSKA}
_EBML_ID_BYTES = 4
_HEAD_BYTES = 128  # more than Matroska's header and the start of its segment


def container_of(file: SourceFile) -> str:
    return _BY_SUFFIX.get(PurePosixPath(file.path).suffix.lower(), MP4)


def require_whole(file: SourceFile) -> None:
    """Refuse an AVI or Matroska file that is shorter than it says. One whose recorder was killed says no size."""
    head = bytes(file.open().read(0, min(file.size, _HEAD_BYTES)))
    if container_of(file) == AVI:
        size = int.from_bytes(head[4:8], "little")
        end = 8 + size if head.startswith(b"RIFF") and size < 0xFFFFFFFF else 0
    else:
        end = _element_end(head, _element_end(head, 0))  # the header, and the segment that has all else
    if end > file.size:
        text = f"{file.path} is cut off, as an unfinished write or copy leaves it. Copy it again."
        raise DamageError(text, "cut-off-file", file=file.path)


def _element_end(head: bytes, start: int) -> int:
    """Return where an element of Matroska ends, or 0 if that is unknown. Leading zeros tell the width of its size."""
    at = start + _EBML_ID_BYTES
    if at >= len(head) or not head[at]:
        return 0
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[at : at + width], "big") & unknown
    return 0 if size == unknown else at + width + size
