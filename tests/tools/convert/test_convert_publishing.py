"""A LeRobot output keeps its episodes' metadata, and has a card that credits its sources and leaks nothing."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import demoreel as dr
from builders.command_line import run
from builders.lerobot import Built
from demoreel.formats.lerobot.writer import appending
from demoreel.formats.writing.licences import licence_named
from demoreel.formats.writing.privacy import is_private

FIXTURES = Path(__file__).parents[2] / "fixtures"
LIST = "meta/episodes/chunk-000/file-000.parquet"
METAS = [
    {"success": True, "seed": np.int32(7), "grade": 1, "pose": np.eye(2, dtype=np.float32), "at": 2**60 + 1},
    {"success": False, "operator": "Zoë", "grade": "good", "scene": {"cups": [1, 2.5]}, "note": None, "raw": b"\xff"},
    {"force": np.float32(0.1), "a/b": 3},
]
CITATION = "@article{wipe,\n  title={Wiping}\n}"
CARD = f"---\nlicense: cc-by-4.0\n---\n- **Homepage:** https://example.org/wipe\n\n```bibtex\n{CITATION}\n```\n"


def described(metas=METAS):
    steps = [{"action": np.full((2, 2), number, np.float32)} for number in range(len(metas))]
    return dr.from_episodes(steps, fps=10, task="wipe").edit(set_meta=dict(enumerate(metas)))


def credited(root, **files):
    Built(root, camera=False)
    info = json.loads((root / "meta/info.json").read_text()) | {"robot_type": "so101"}
    (root / "meta/info.json").write_text(json.dumps(info))
    for name, text in files.items():
        (root / name.replace("_", ".")).write_bytes(text.encode())
    return dr.open(root)


def card_of(output):
    text = (Path(output) / "README.md").read_text(encoding="utf-8")
    return yaml.safe_load(text.split("---\n")[1]), text


def assert_has_metas(data, metas):
    for episode, meta in zip(data, metas, strict=True):
        for key, value in meta.items():
            assert isinstance(episode.meta[key], type(value)) and repr(episode.meta[key]) == repr(value), key
        assert not {key for other in metas for key in other if key not in meta} & episode.meta.keys()


@pytest.mark.parametrize("to", ["lerobot-v3.0", "lerobot-v2.1"])
def test_metadata_comes_back_with_its_types_and_follows_its_episode(tmp_path, to):
    output = dr.open(dr.convert(described(), tmp_path / "out", to))
    assert_has_metas(output, METAS)
    again = dr.open(dr.convert(output[::-1], tmp_path / "again", "lerobot"))
    assert_has_metas(again, METAS[::-1])
    assert [episode.meta["source_episode"] for episode in again] == ["episode_2", "episode_1", "episode_0"]


def test_a_column_is_typed_though_most_episodes_lack_it(tmp_path):
    metas = [{}] * 40 + [{"success": True}]
    out = dr.convert(described(metas), tmp_path / "out", "lerobot").path
    assert pq.read_table(out / LIST)["success"].to_pylist() == [None] * 40 + [True]


def test_version_1_is_read_and_credited(tmp_path):
    data = dr.open(FIXTURES / "published_v1")
    assert_has_metas(data, METAS)
    front, text = card_of(dr.convert(data, tmp_path / "out", "lerobot"))
    assert front["license"] == "cc-by-4.0" and CITATION in text and "### wiping" in text
    assert sorted(path.name for path in (tmp_path / "out").glob("README*")) == ["README.md", "README.source.md"]


def test_a_column_that_another_tool_changed_counts_and_a_newer_record_is_refused(tmp_path):
    out = shutil.copytree(FIXTURES / "published_v1", tmp_path / "out")
    table = pq.read_table(out / LIST, partitioning=None)
    records = table["demoreel_meta"].to_pylist()
    changes = {"success": [False, True, None], "seed": [7.0, None, None]}
    changes["demoreel_meta"] = [records[0], records[1].replace('"version": 1', '"version": 2'), "{"]
    pq.write_table(pa.table(table.to_pydict() | changes), out / LIST)
    data = dr.open(out)
    assert (data[0].meta["success"], repr(data[0].meta["seed"])) == (False, repr(np.int32(7)))
    for position, message in ((1, "Upgrade"), (2, "unexpected value")):
        with pytest.raises(dr.DataError, match=message):
            dict(data[position].meta)


def test_the_recorder_keeps_metadata_and_all_its_lists_get_new_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(appending, "_EPISODES_IN_A_LIST", 2)
    metas = [{}, *METAS, {"success": "partly"}]
    for some in (metas[:3], metas[3:]):
        with dr.Recorder(tmp_path, fps=10) as recorder:
            for meta in some:
                recorder.add({"action": [0.5, 1.0]})
                with pytest.raises(dr.DataError, match="keeps the name 'length'"):
                    recorder.end_episode(meta={"length": 9})
                recorder.end_episode("wipe", meta=meta)
    assert_has_metas(dr.open(tmp_path), metas)
    first, *others = map(pq.read_schema, tmp_path.glob("meta/episodes/*/*"))
    assert others == [first, first] and "license" not in card_of(tmp_path)[0]


@pytest.mark.parametrize("through", ["nothing", "pack", "lerobot-v2.1", "rlds", "hdf5"])
def test_licence_and_credit_outlast_their_source(tmp_path, through):
    data = credited(tmp_path / "wiping", README_md="\ufeff" + CARD.replace("\n", "\r\n"))
    if through != "nothing":
        between = tmp_path / "between"
        data = dr.open(dr.pack(data, between) if through == "pack" else dr.convert(data, between, through))
        shutil.rmtree(tmp_path / "wiping")
    front, text = card_of(out := dr.convert(data, tmp_path / "out", "lerobot").path)
    assert (front["license"], front["tags"], front["task_categories"]) == ("cc-by-4.0", ["LeRobot"], ["robotics"])
    assert all(part in text for part in ("### wiping", "**Robot:** so101", "<https://example.org/wipe>", CITATION))
    assert "| action | float32 |" in text and "between" not in text
    assert (out / "README.source.md").exists() == ("README.source.md" in text) == (through not in ("rlds", "hdf5"))
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.rglob("*.*") if path.is_file())


def test_a_licence_is_stated_only_if_all_sources_or_the_user_do(tmp_path):
    mit, none = credited(tmp_path / "a", LICENSE="MIT License\n\nCopyright"), credited(tmp_path / "b")
    assert card_of(dr.convert(dr.merge([mit, mit]), tmp_path / "same", "lerobot"))[0]["license"] == "mit"
    front, text = card_of(dr.convert(dr.merge([mit, none]), tmp_path / "mixed", "lerobot"))
    assert "license" not in front and "[LICENSE.source](LICENSE.source)" in text and "**License:** mit" in text
    assert (
        run("convert", str(none.path), str(tmp_path / "own"), "--to", "lerobot", "--license", "Lab: terms #2")[0] == 0
    )
    front, _ = card_of(dr.convert(tmp_path / "own", tmp_path / "onward", "lerobot"))
    assert (front["license"], front["license_name"]) == ("other", "lab-terms-2")


def test_tfds_states_its_own_and_a_placeholder_is_nothing(tmp_path):
    source = dr.convert(described([{}]), tmp_path / "wipe/1.0.0", "rlds").path
    (source / "demoreel-meaning.json").unlink()
    stated = {"citation": "// TODO(wipe): BibTeX", "redistributionInfo": {"license": "CC BY 4.0"}}
    stated["location"] = {"urls": ["https://ann:secret@example.org/wipe"]}
    (path := source / "dataset_info.json").write_text(json.dumps(json.loads(path.read_text()) | stated))
    front, text = card_of(dr.convert(source, tmp_path / "out", "lerobot", fps=10))
    assert front["license"] == "cc-by-4.0" and "### wipe" in text and "TODO" not in text and "secret" not in text


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("\n   Apache License\n   Version 2.0, January 2004\n", "apache-2.0"),
        ("Attribution-NonCommercial-ShareAlike 4.0 International\n\n====", "cc-by-nc-sa-4.0"),
        ("SPDX-License-Identifier: BSD-3-Clause", "bsd-3-clause"),
        ("For research only. The code has the\nMIT License", None),
        ("MIT License with Commons Clause", None),
    ],
)
def test_a_licence_is_known_by_its_title_alone(text, name):
    assert licence_named(text) == name


def test_paths_accounts_and_credentials_are_left_out(tmp_path):
    private = {
        "file_path": "/cluster/ann/out",
        "model": '<mesh file="/home/ann/arm.stl"/>',
        "config": json.dumps({"log": "C:\\Users\\ann", "rate": 3}),
        "videos": np.array(["https://example.org/a.mp4?X-Amz-Signature=ann"]),
        "user": "ann",
    }
    public = {"topics": {"/camera/image_raw": 3}, "paper": "https://example.org/data/a.pdf", "file": "day/1.h5"}
    assert all(is_private(value, key) for key, value in private.items())
    done = dr.convert(described([public, private | public]), tmp_path / "out", "lerobot-v2.1")
    assert_has_metas(output := dr.open(done), [public, public])
    assert not private.keys() & output[1].meta.keys()
    assert f"episode metadata ({', '.join(private)})" in [item.what for item in done.left_out]


def test_an_outcome_outlasts_the_path_that_stated_it(tmp_path):
    metas = [{"recording_folderpath": f"/nfs/lab/{folder}/day/recordings"} for folder in ("success", "failure", "x")]
    output = dr.open(dr.convert(described(metas), tmp_path / "out", "lerobot"))
    assert [episode.meta.get("success") for episode in output] == [True, False, None]


def test_only_the_hubs_address_is_given_for_a_remote_source(tmp_path, hub, web):
    local = credited(tmp_path / "wiping", README_md=CARD).path
    on_hub, on_web = hub.put(local), web.put(local).replace("://", "://ann:secret@")
    front, text = card_of(dr.convert(dr.merge([dr.open(on_hub), dr.open(on_web)]), tmp_path / "out", "lerobot"))
    repository = on_hub.removeprefix("hf://").removesuffix("/wiping")
    assert front["license"] == "cc-by-4.0" and f"<https://huggingface.co/{repository}>" in text
    assert "secret" not in text and "127.0.0.1" not in text


def test_a_simulators_robot_is_named(tmp_path):
    arguments = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {"robots": ["Panda"]}})
    source = dr.convert(described([{"env_args": arguments}]), tmp_path / "lift.hdf5", "hdf5")
    assert "**Robot:** Panda" in card_of(dr.convert(source, tmp_path / "out", "lerobot"))[1]


def test_users_text_stays_text_in_the_card(tmp_path):
    data = described([{"<b>x</b>": 1}]).describe(names={"action": ["a|b\n# c", "[d](e)"]})
    _, text = card_of(dr.convert(data, tmp_path / "out", "lerobot"))
    assert r"| a\|b \# c, \[d\](e) |" in text and r"\<b\>x\</b\>" in text


def test_overwriting_never_deletes_an_edited_card(tmp_path):
    out = dr.convert(described(), tmp_path / "out", "lerobot").path
    dr.convert(described(), out, "lerobot", license="mit", overwrite=True)
    (out / "README.md").write_text(edited := card_of(out)[1].replace("license: mit", "license: odbl"))
    with pytest.raises(FileExistsError, match=r"holds README\.md"):
        dr.convert(described(), out, "lerobot", overwrite=True)
    assert card_of(dr.convert(out, tmp_path / "onward", "lerobot"))[0]["license"] == "odbl"
    assert (tmp_path / "onward/README.source.md").read_text() == edited == card_of(out)[1]


def test_a_matrix_has_statistics_along_its_last_axis(tmp_path):
    poses = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    dr.convert(dr.from_episodes([{"action": poses[:, 0], "pose": poses}], fps=10), tmp_path / "out", "lerobot")
    with dr.Recorder(tmp_path / "out", fps=10) as recorder:
        recorder.add({"action": poses[0, 0], "pose": poses[0] + 100})
        recorder.end_episode()
    found = json.loads((tmp_path / "out/meta/stats.json").read_text())["pose"]
    np.testing.assert_allclose(found["mean"], np.concatenate([poses, poses[:1] + 100]).mean(axis=(0, 1)), rtol=1e-6)
    assert found["count"] == [5]


def test_an_outcome_under_another_name_is_found_as_success(tmp_path):
    metas = [{"is_episode_successful": True, "user_id": "zoe"}, {"failure": True}, {}]
    output = dr.convert(described(metas), tmp_path / "out", "lerobot")
    listed = pq.read_table(Path(output) / LIST)
    assert listed["success"].to_pylist() == [True, False, None] and "user_id" not in listed.column_names


def test_the_card_explains_labels_and_a_source_that_is_no_file(tmp_path):
    steps = {"action": np.zeros((2, 2), np.float32), "episode_success": np.full(2, -1, np.int8)}
    _, text = card_of(dr.convert(dr.from_episodes([steps], fps=10), tmp_path / "out", "lerobot"))
    assert "### Arrays given in Python" in text and "memory" not in text and "-1 if that is not known" in text
