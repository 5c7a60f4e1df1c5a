"""What happens to files on their way between people's machines never changes what is read."""

import os
import shutil
import warnings

import pytest

import demoreel as dr
from builders.every_format import BUILDERS, files_in, readable_values

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        "


def text_files(folder):
    suffixes = (".json", ".jsonl", ".yaml", ".zarray", ".zgroup", ".zattrs")
    return [file for file in files_in(folder) if file.name.endswith(suffixes)]


def finder_litter(folder, path):
    for entry in [folder, *folder.rglob("*")]:
        entry.with_name(f"._{entry.name}").write_bytes(APPLE_DOUBLE)
        if entry.is_dir():
            (entry / ".DS_Store").write_bytes(b"\x00\x00\x00\x01Bud1")
    return path


def unzipped_on_another_system(folder, path):
    """A zip made on a Mac holds a second tree, with the same folders."""
    for file in files_in(folder):
        litter = folder.parent / "__MACOSX" / file.relative_to(folder.parent).with_name(f"._{file.name}")
        litter.parent.mkdir(parents=True, exist_ok=True)
        litter.write_bytes(APPLE_DOUBLE)
    return folder.parent


def edited_on_windows(folder, path):
    for file in text_files(folder):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    return path


def blank_lines(folder, path):
    for file in text_files(folder):
        file.write_bytes(b"\n" + file.read_bytes().replace(b"\n", b"\n\n \n") + b"\n\n")
    return path


def bom_before_a_blank_line(folder, path):
    return edited_on_windows(folder, blank_lines(folder, path))


def upper_case_extensions(folder, path):
    for file in files_in(folder):
        file.rename(file.with_name(file.stem + file.suffix.upper()))
    return path if path == folder else path.with_suffix(path.suffix.upper())


def spaces_and_accents(folder, path):
    return folder.rename(folder.with_name("données [v2] {ß} 100% #1 ?")) / path.relative_to(folder)


def hugging_face_cache(folder, path):
    (blobs := folder.parent / "blobs").mkdir()
    for number, file in enumerate(files_in(folder)):
        file.symlink_to(os.path.relpath(file.rename(blobs / f"{number:040x}"), file.parent))
    (folder / ".gitattributes").write_text("*.mp4 filter=lfs\n")
    (folder / "README.md").write_text("# A dataset\n")
    return path


def read_only(folder, path):
    for entry in [*folder.rglob("*"), folder]:
        entry.chmod(0o555)
    return path


def one_too_high(folder, path):
    return path.parent


def one_too_low(folder, path):
    """A scene or a bag is a dataset of its own."""
    parts = [
        child for child in sorted(folder.iterdir()) if child.is_dir() and not child.name.startswith(("scene", "run"))
    ]
    assert all(dr.open(part).path == path for part in parts)
    return parts[0] if parts else path


HABITS = [
    *(finder_litter, unzipped_on_another_system, edited_on_windows, blank_lines, bom_before_a_blank_line),
    *(upper_case_extensions, spaces_and_accents, hugging_face_cache, read_only, one_too_high, one_too_low),
]


def findings(path):
    return sorted((finding.severity, finding.code) for finding in dr.check(path).findings)


@pytest.fixture(scope="module", params=BUILDERS)
def tidy(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tidy") / "dataset"
    path = BUILDERS[request.param](folder)
    return folder, path, readable_values(path), findings(path)


@pytest.mark.parametrize("habit", HABITS)
def test_untidiness_never_matters(tidy, habit, tmp_path):
    folder, path, values, found = tidy
    copy = shutil.copytree(folder, tmp_path / "dataset")
    path = habit(copy, copy / path.relative_to(folder))
    before = sorted(tmp_path.rglob("*"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", dr.DataWarning)
        assert all(isinstance(episode.meta, dict) for episode in dr.open(path))
    assert values and list(readable_values(path).values()) == list(values.values())
    assert findings(path) == found
    assert sorted(tmp_path.rglob("*")) == before


RECIPES = {
    "json": """{
  "format": "demoreel-recipe",
  "version": 1,
  "fields": {"action": {"shape": [2], "dtype": "float32", "kind": "numeric"}},
  "windows": {"action": {"field": "action", "offsets": [0, 1]}},
  "fps": 1e1
}
""",
    "yaml": """# typed by hand
format: demoreel-recipe
version: 1
fields: {action: {shape: [2], dtype: float32, kind: numeric}}
windows: {action: {field: action, offsets: [0, 1]}}
fps: 1e1
""",
    "toml": """# typed by hand
format = "demoreel-recipe"
version = 1
fields.action = {shape = [2], dtype = "float32", kind = "numeric"}
windows.action = {field = "action", offsets = [0, 1]}
fps = 1e1
""",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", ["json", "yaml", "YML", "toml", "TOML"])
def test_recipes_load_as_editors_save_them(tmp_path, suffix, encoding):
    text = "\n" + RECIPES[suffix.lower().replace("yml", "yaml")].replace("\n", "  \r\n\r\n")
    (path := tmp_path / f"ma recette é.{suffix}").write_bytes(text.encode(encoding))
    assert dr.Recipe.load(path).shapes["action"] == (2, 2)


@pytest.mark.parametrize(
    ("suffix", "old", "new", "message"),
    [
        ("json", "[0, 1]", "[0, 1,]", "line 5"),
        ("json", '"version": 1,', '"version": 1, // one', "line 3"),
        ("json", '"version"', "'version'", "line 3"),
        ("json", '"fps"', '"version"', "'version'.*twice"),
        ("json", '"offsets"', '"fi\\u0065ld"', "'field'.*twice"),
        ("json", '"numeric"', '"numéric"', "byte 0xe9 in position.*UTF-8"),
        ("yaml", "version", "\tversion", "line 3"),
        ("yaml", "[0, 1]", "[0, 1", "line 5"),
        ("yaml", "fps", "version", "line 6.*'version'.*twice"),
        ("yaml", "offsets", "field", "line 5.*'field'.*twice"),
        ("yaml", "1e1", "\x01", "character #x0001.*position"),
        ("yaml", "1e1", "2024-13-01", "month must be"),
        ("yaml", "1e1", "!!python/name:os.getcwd ''", "line 6"),
        ("yaml", "1e1", "!!bool 7", "not valid YAML"),
        ("toml", "version = 1", "version: 1", "line 3"),
        ("toml", "fps", "version", "line 6"),
        ("toml", "1e1\n", "[1", "Unclosed array"),
    ],
)
def test_a_slip_in_a_recipe_is_placed_or_named(tmp_path, suffix, old, new, message):
    (path := tmp_path / f"recipe.{suffix}").write_bytes(RECIPES[suffix].replace(old, new).encode("latin-1"))
    with pytest.raises(dr.DataError, match=f"recipe.{suffix}.*{message}") as refusal:
        dr.Recipe.load(path)
    assert "cut off" not in str(refusal.value)


def test_a_yaml_merge_may_override_a_key(tmp_path):
    windows = "windows: {action: &a {field: action, offsets: [0, 1]}, next: {<<: *a, offsets: [1]}}"
    lines = RECIPES["yaml"].splitlines()
    (path := tmp_path / "recipe.yaml").write_text("\n".join([*lines[:4], windows]))
    assert dr.Recipe.load(path).shapes["next"] == (1, 2)
