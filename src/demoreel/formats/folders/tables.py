"""Read tables as people save them, and group their columns into vectors."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from demoreel.dataset.guesses import is_signal, words_of
from demoreel.errors import DamageError

_DELIMITERS = ("\t", ";", ",", "|", " ")  # a comma beside one of the first two is a decimal mark
_LINES_TRIED = 30
_COMMENT = re.compile(r"#(?!N/A|NAME\?|[A-Z/0]+!|#{2,}[,;\t])")  # a spreadsheet's errors are cells
_NO_VALUE = pa.array(["", "na", "n/a", "#n/a", "null", "none", "-", "<na>"])
_NUMBER = r"^[-+]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?|(?i:nan|inf|infinity))$"
_THOUSANDS = r"^[-+]?[1-9][0-9]{0,2}(MARK[0-9]{3})+$"
UNIX_SECONDS = (1e9, 4e9)  # the years 2001 to 2096, which no other unit can be taken for
LEAST_COUNTED = 5  # fewer rows may count up by chance
_QUOTED_ARRAY = re.compile(r'"(?:array\(|tensor\()?\[[^"]*"')
_WRAPPERS = re.compile(r"np\.\w+|array|tensor|,\s*(?:dtype|device)=[^,)]*")
_MARKED = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,\s][0-9]{3})+([.,][0-9]+)?")
_INDEX = re.compile(r"|Unnamed: 0|__index_level_0__")
_AXIS = r"(?:d|q|r|v|w|f|t|delta_?)?[xyzw]|(?:d|delta_?)?(?:roll|pitch|yaw)"
_ROLE = re.compile(r"(actions?|act|cmd|commands?|states?|obs|observations?|observation\.state|proprio)", re.IGNORECASE)
_AFTER_ROLE = re.compile(rf"(observation\.state|{_ROLE.pattern})(?:[_./ :\[-].*|[0-9]+)", re.IGNORECASE)
_NO_NAMED_JOINT = re.compile("[0-9]|vel|speed|effort|torque|current|load|time|[_.][xyz]$")
_NUMBERED = re.compile(r"(.*?)[_./ \[-]*([0-9]+)\]?((?:[_./ -][^0-9]*)?)")
_ON_AXIS = re.compile(rf"(?:(.*?)[_./ -])?({_AXIS})", re.IGNORECASE)
_STEP_NAMES = ("frame_index", "frame_idx", "frame_id", "frame_number", "frame_num", "frame", "step", "step_index")
STEP_NAMES = (*_STEP_NAMES, "step_idx", "step_id", "timestep", "time_step", "idx", "index")
TIME_NAME = re.compile(
    r"(?:t|ts|date_?time|elapsed|(?:.*[_. %])?(?:times?|time_?stamps?|stamps?))(?:_(?:unix|epoch|utc|elapsed))?"
    r"(?:[_ ]?[(\[]?(s|secs?|seconds|ms|us|ns)[)\]]?)?",
    re.IGNORECASE,
)
# The two halves of a ROS time.
SECONDS, NANOSECONDS = (
    re.compile(rf"(?:.*(?:stamp|time)[_.])?{name}s?", re.IGNORECASE) for name in ("sec", "n(?:ano)?sec")
)
_COUNTER = re.compile(r"(?:.*header[_.])?seq|sequence_(?:number|id)|(?:frame|step)_(?:count|no)|tick|dt", re.IGNORECASE)


class Top(NamedTuple):
    """What a table starts with. "numbers" is 0, 1, 2 taken as a header, and "doubtful" the same taken as a row."""

    kind: Literal["names", "numbers", "doubtful", "none"]
    width: int


def as_unicode(data: bytes | bytearray) -> str:
    """Decode a text file. One that is no Unicode was saved by a spreadsheet on Windows."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def read_csv(text: str, path: str, numbered_header: bool | None = None) -> tuple[Any, bool, Top]:
    """Return the columns by name, or one array if they have none, whether the last row was cut short, and the top."""
    lines = _lines(text.replace("\N{MINUS SIGN}", "-"))
    lines = lines[1:] if lines and lines[0].lower().startswith("sep=") else lines
    comments = [line.lstrip("# ") for line in lines[:_LINES_TRIED] if _COMMENT.match(line)]
    if not (lines := [line for line in lines if not _COMMENT.match(line)]):
        raise DamageError(f"{path} has no rows.", "empty-file", file=path)
    delimiter, width = _delimiter(lines[:_LINES_TRIED])
    if delimiter == " ":
        lines, comments = ([" ".join(line.split()) for line in own] for own in (lines, comments))
    head = list(csv.reader(lines[:_LINES_TRIED], delimiter=delimiter, skipinitialspace=True))
    first = next(n for n, row in enumerate(head) if not _is_title(row, width) or n == len(head) - 1)
    names: list[str] | None = [name.strip() for name in head[first]]
    top = Top(_kind_of_top(head[first], head[first + 1 :], numbered_header), width)
    if top.kind in ("names", "numbers"):
        first += 1 + _is_row_of_units(head[first + 1 :])
    else:  # NumPy writes its header as a comment
        names = next((row for row in csv.reader(comments[-1:], delimiter=delimiter) if len(row) == width > 1), None)
    rows = lines[first:]
    is_cut = len(rows) > 1 and text[-1] not in "\r\n" and len(next(csv.reader(rows[-1:], delimiter=delimiter))) < width
    cells = _cells(rows[: len(rows) - is_cut], delimiter, width, path)
    labels = [name.strip() for name in names or []][:width]
    labels += [""] * (width - len(labels))
    has_commas = _has_decimal_commas(cells, delimiter, path)
    columns: dict[str, Any] = {}
    for place, (label, column) in enumerate(zip(labels, cells, strict=True)):
        if label or column.null_count < len(column):
            name = "index" if names and not place and _INDEX.fullmatch(label) else label or f"column_{place}"
            if name in columns and not (name == "index" and place):
                raise DamageError(f"{path} has two columns named {name!r}. Rename one.", "bad-metadata", file=path)
            columns[name] = _typed(column, has_commas, f"{path}, column {name!r},")
    is_numbered = [name for name in columns if name != "index"] == list(
        map(str, range(len(columns) - ("index" in columns)))
    )
    if (names is None or is_numbered) and all(getattr(one, "ndim", 0) == 1 for one in columns.values()):
        return _unnamed(columns), is_cut, top
    return columns, is_cut, top


def _lines(text: str) -> list[str]:
    """Split a table into rows. Below the header, one of empty cells counts too, or later ones would shift."""
    text = _QUOTED_ARRAY.sub(lambda found: " ".join(found[0].split()), text)  # NumPy wraps what it prints
    lines = [line for line in re.split(r"\r\n?|\n", text) if line.strip(" \0\x1a")]
    filled = [number for number, line in enumerate(lines) if line.strip(' \t,;"\0\x1a')]
    if not filled:
        return []
    # Above the header, such rows only set off a title.
    first = next((n for n in filled if re.search(r'(?:^|[,;\t\[" ])[-+]?[0-9.]+(?:$|[,;\t"e])', lines[n])), filled[-1])
    above = [n for n in filled if n < first]
    first = above[-1] if above else first
    return [lines[n] for n in filled if n < first] + lines[first : filled[-1] + 1]


def _unnamed(columns: dict[str, Any]) -> Any:
    """Make one array of columns without names. A first one that counts or times the rows stays apart."""
    (name, first), *others = columns.items()
    apart = "index" if name == "index" else _kind_of_first(first, [one for _, one in others])
    values = list(columns.values())[bool(apart) :]
    if not values or any(one.dtype == object for one in values) or _would_round(values):
        return columns
    array = np.ma.stack(values, axis=1) if len(values) > 1 else values[0]
    return {"": array, apart: first} if apart and len(first) >= LEAST_COUNTED and first.dtype != object else array


def _kind_of_first(column: np.ndarray, others: list[np.ndarray]) -> str:
    """Return "timestamp" for Unix times, "index" for whole numbers that count rows of floats, and otherwise ""."""
    if not others or len(column) < LEAST_COUNTED or column.dtype.kind not in "if" or np.ma.is_masked(column):
        return ""
    low, high = UNIX_SECONDS
    gaps = np.diff(column := np.sort(column))
    if gaps.any() and any(low <= column[0] / 1000**power <= column[-1] / 1000**power < high for power in range(4)):
        return "timestamp"
    counts = column.dtype.kind == "i" and column[0] in (0, 1) and (gaps > 0).all() and np.median(gaps) == 1
    return "index" if counts and any(one.dtype.kind == "f" for one in others) else ""


def _delimiter(lines: list[str]) -> tuple[str, int]:
    """Choose the delimiter that gives most lines the same number of cells, and return that number too."""
    best, most = ("\t", 1), len(lines) // 2
    for delimiter in _DELIMITERS:
        own = [" ".join(line.split()) for line in lines] if delimiter == " " else lines
        with suppress(csv.Error):
            width, count = Counter(map(len, csv.reader(own, delimiter=delimiter))).most_common(1)[0]
            if width > 1 and count > most:
                best, most = (delimiter, width), count + 1  # a header alone does not turn decimal commas into cells
    return best


def _is_title(row: list[str], width: int) -> bool:
    filled = [cell for cell in row if cell.strip()]
    return not any(re.match(_NUMBER, cell.strip()) for cell in filled[:1]) and (
        len(row) < width - 1 or (len(filled) == 1 and width > 2)
    )


def _is_row_of_units(rows: list[list[str]]) -> bool:
    """Whether the first row has no number, and above the second's numbers words, or dashes that no later row has."""
    numbers = [[bool(re.match(_NUMBER, cell.strip())) for cell in row] for row in rows[:2]]
    if len(rows) < 2 or any(numbers[0]):
        return False
    above = [cell.strip().lower() for cell, is_number in zip(rows[0], numbers[1], strict=False) if is_number]
    if set(above) == {"-"}:
        return not any(cell.strip() == "-" for row in rows[1:] for cell in row)
    return bool(set(above) - set(_NO_VALUE.to_pylist()))


def _kind_of_top(
    row: list[str], below: list[list[str]], numbered_header: bool | None
) -> Literal["names", "numbers", "doubtful", "none"]:
    cells = [cell.strip() for cell in row]
    counted = cells[1:] if not cells[0] else cells
    if not counted or counted != list(map(str, range(len(counted)))):  # as pandas names an array's columns
        return "none" if any(re.match(_NUMBER, cell) or cell.startswith("[") for cell in cells) else "names"
    if not cells[0] or numbered_header is not None:
        return "numbers" if not cells[0] or numbered_header else "none"
    # pandas writes a float as 1.0 or with all its digits, and never as 0. A recorder may start a clock with a bare 0.
    values = [cell.strip() for other in below for cell in other if cell.strip()]
    if len(cells) == 1:
        are_floats = any(cell.endswith(".0") or len(cell.partition(".")[2]) > 6 for cell in values)
    else:
        are_floats = any("." in cell for cell in values)
    has_whole = len(cells) < 3 and any(cell.lstrip("-").isdecimal() for cell in values)
    return "numbers" if are_floats and not has_whole else "doubtful" if below else "none"


def _cells(rows: list[str], delimiter: str, width: int, path: str) -> list[Any]:
    """Read every column as text, with null for a cell that has no value."""
    names = list(map(str, range(width)))
    if not rows:
        raise DamageError(f"{path} has a header and no rows.", "empty-episode", file=path)
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO("\n".join([*rows, ""]).encode(errors="replace")),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        text = f"{path} is not a table with {width} cells in each row ({str(error)[:200]}). Mend that row."
        raise DamageError(text, "corrupt-file", file=path) from None
    whole = pc.utf8_trim_whitespace(pa.concat_arrays([column.combine_chunks() for column in table.columns]))
    whole = pc.if_else(pc.is_in(pc.utf8_lower(whole), _NO_VALUE), None, whole)
    return [whole.slice(place * len(table), len(table)) for place in range(width)]


def _has_decimal_commas(cells: list[Any], delimiter: str, path: str) -> bool:
    """Tell whether commas in numbers are decimal marks. Raises DataError if a mark may as well set off thousands."""
    whole = pa.concat_arrays(cells)
    if not len(commas := whole.filter(pc.match_substring(whole, ","))):
        return False
    if not len(commas := commas.filter(pc.match_substring_regex(commas, _NUMBER))):
        return False
    doubtful = whole.filter(pc.match_substring_regex(whole, _THOUSANDS.replace("MARK", r"\.")))
    if delimiter != ";" and pc.all(pc.match_substring_regex(commas, _THOUSANDS.replace("MARK", ","))).as_py():
        doubtful = commas
    if len(doubtful):
        raise DamageError(
            f"{path} has the number {doubtful[0].as_py()!r}, whose mark may be a decimal one or set off thousands. "
            "Save the table with decimal points, and without marks for thousands.",
            "bad-metadata",
            file=path,
        )
    return True


def _typed(column: Any, has_commas: bool, where: str) -> Any:
    """Return whole numbers, which stay exact, or else floats, flags, lists or text."""
    numbers = pc.replace_substring(column, ",", ".") if has_commas else column
    first = column.drop_null()[0].as_py() if column.null_count < len(column) else "nan"
    for kind in (pa.int64(), pa.float64(), pa.bool_())[int("." in first) :]:
        with suppress(pa.ArrowInvalid):
            return as_values(pc.cast(numbers, kind))
    texts = column.to_pylist()
    if first.startswith(("[", "(", "array(", "tensor(")):
        with suppress(ValueError):
            return [text and _printed_array(text) for text in texts]
    if marked := next((text for text in texts if text and _MARKED.fullmatch(text)), None):
        text = f"{where} has {marked!r}. Save the table without marks for thousands."
        raise DamageError(text, "bad-metadata", file=where.rpartition(", column ")[0])
    odd = [(row, text) for row, text in enumerate(texts, 1) if text is not None and not re.match(_NUMBER, text)]
    if odd and 2 * len(odd) < len(column) - column.null_count:
        text = f"{where} holds numbers, but row {odd[0][0]:,} has {odd[0][1]!r}. Mend or empty that cell."
        raise DamageError(text, "bad-metadata", file=where.rpartition(", column ")[0])
    return np.array([text or "" for text in texts], object)


def _printed_array(text: str) -> np.ndarray:
    """Read a vector or a matrix as Python, NumPy or PyTorch prints it. Raises ValueError for any other text."""
    bare = re.sub("[()]", " ", _WRAPPERS.sub("", text))
    rows = [row.replace(",", " ").split() for row in re.findall(r"\[([^][]*)\]", bare) or [bare]]
    if (depth := re.match(r"[\s\[]*", bare)[0].count("[")) > 2 or (depth < 2 and len(rows) > 1):  # type: ignore[index]
        raise ValueError(text)
    return np.array(rows if depth == 2 else rows[0], np.float64)


def as_values(column: Any) -> Any:
    """Return an Arrow column as an array, which is masked where it is null, or else as a list."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind = column.type
    if pa.types.is_timestamp(kind):
        return as_values(column.cast(pa.timestamp("ns", kind.tz)).cast(pa.int64()))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        if not column.null_count:
            return column.to_numpy(zero_copy_only=False)
        values = column.fill_null(pa.scalar(0).cast(kind)).to_numpy(zero_copy_only=False)
        return np.ma.array(values, mask=column.is_null().to_numpy(zero_copy_only=False))
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if is_list and not column.null_count and len(widths := pc.unique(pc.list_value_length(column))) == 1:
        inner = as_values(column.flatten())
        if isinstance(inner, np.ndarray):
            return inner.reshape(len(column), widths[0].as_py(), *inner.shape[1:])
    return column.to_pylist()


def read_arrow(source: Any, path: str, is_parquet: bool) -> dict[str, Any]:
    import pyarrow.parquet as pq
    from pyarrow import feather

    try:
        if is_parquet:
            table = pq.ParquetFile(source).read(use_threads=False)
        else:
            table = feather.read_table(source, use_threads=False, memory_map=False)
            table.validate(full=True)  # its buffers are used as they lie
        names = ["index" if _INDEX.fullmatch(name) else name for name in table.column_names]
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        kind = "Parquet" if is_parquet else "Feather"
        text = f"{path} is not a readable {kind} file ({error}). It is cut off or corrupt."
        raise DamageError(text, "corrupt-file", file=path) from None
    return dict(zip(names, map(as_values, table.columns), strict=True))


def _would_round(columns: Iterable[np.ndarray]) -> bool:
    return any(one.dtype.kind in "iu" and np.abs(one).max(initial=0) > 2**53 for one in map(np.ma.getdata, columns))


@lru_cache(4096)
def is_bookkeeping(name: str) -> bool:
    """Whether a column counts or times the rows."""
    last = name.rpartition("/")[2]
    return last.lower() in STEP_NAMES or any(own.fullmatch(last) for own in (TIME_NAME, SECONDS, NANOSECONDS, _COUNTER))


def names_a_role(name: str) -> bool:
    """Whether a name is that of the action or the state as a whole."""
    return bool(_ROLE.fullmatch(name.rpartition("/")[2]))


def arms(names: list[str]) -> dict[str, list[str]]:
    """Group the joints of teleoperation that are named one by one, such as leader_elbow and follower_elbow."""
    groups = {arm: [name for name in names if re.match(f"{arm}[_./]", name)] for arm in ("leader", "follower")}
    return {arm: own for arm, own in groups.items() if len(own) > 1 and not any(map(_NO_NAMED_JOINT.search, own))}


def vectors(names: list[str], is_one_role: bool) -> dict[str, list[str]]:
    """Group columns of single numbers by their names, such as action_0 and action_1, or x, y and z.

    With `is_one_role`, the file's name says what all its signals are, and they become the vector "".
    """
    names = [name for name in names if is_signal(name) and not is_bookkeeping(name) and "episode" not in words_of(name)]
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if found := _AFTER_ROLE.fullmatch(name):
            groups[found[1]].append(name)
        elif (found := _NUMBERED.fullmatch(name)) and not _ON_AXIS.fullmatch(name):
            groups[(found[1] + found[3]).strip("_./ -") or "values"].append(name)
        elif found := _ON_AXIS.fullmatch(name):
            axis = found[2].lower()
            bare = "position" if len(axis) == 1 else "delta" if axis[0] == "d" else f"{axis[0]}_xyz"
            is_angle = axis[0] in "qr" or axis in ("pitch", "yaw")
            groups[found[1] or ("orientation" if is_angle else bare)].append(name)
    for own in groups.values():
        found_numbers = [_NUMBERED.fullmatch(name) for name in own]
        if all(found_numbers) and len({(one[1], one[3]) for one in found_numbers if one}) == 1:
            own.sort(key=lambda name: int(re.findall("[0-9]+", name)[-1]))  # a spreadsheet may put 10 before 2
    roles = {name for name in groups if names_a_role(name)}
    if is_one_role and names and not roles and not any(map(names_a_role, names)):
        return {"": next((own for own in groups.values() if len(own) == len(names)), names)}
    return {name: own for name, own in groups.items() if len(own) > 1}
