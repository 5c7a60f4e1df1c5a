import base64
import io
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import demoreel as dr
from builders import episodes, lerobot, toy_format
from builders.packs import spy_on_reads
from demoreel.dataset.view import view_of

installed = toy_format.installed
MARKUP = "\"'><script>alert(1)<b a=&amp;"
TAGS = {"div", "span", "b", "img", "details", "summary", "table", "tr", "td"}


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.text, self.frames, self.charts, self.source = set(), "", [], [], shown._repr_html_()
        self.feed(self.source.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            kind, content = dict(attributes)["src"].split(";base64,")
            if kind == "data:image/jpeg":
                self.frames.append(np.asarray(Image.open(io.BytesIO(base64.b64decode(content)))))
            else:
                self.charts.append(ElementTree.fromstring(base64.b64decode(content)))

    def handle_data(self, data):
        self.text += data

    @property
    def greys(self):
        return [frame.mean() for frame in self.frames]


def test_a_dataset_shows_the_middle_of_each_episode(tmp_path):
    data = dr.open(lerobot.Built(tmp_path / "data").root)
    page = Page(data.select([2, 0]))
    assert page.greys == pytest.approx(lerobot.grey([9, 1]).tolist(), abs=2.5)
    for fact in ("2 episodes", "8 steps (3 to 5 each)", "30 fps", "data[1], 3 steps", "16x32x3", data[2].task):
        assert fact in page.text
    assert "0 episodes" in Page(data[:0]).text


def test_an_episode_shows_frames_and_named_curves(tmp_path):
    image = np.broadcast_to(np.arange(0, 180, 20, np.uint8)[:, None, None, None], (9, 8, 8, 3))
    steps = {"action": np.arange(18.0).reshape(9, 2), "image": image, "depth": image[..., :1].astype(np.float32) + 1}
    page = Page(episodes.dataset(tmp_path, [steps], {"action": ["elbow", "wrist"]})[0])
    assert page.greys[:5] == pytest.approx([0, 40, 80, 120, 160], abs=2)
    assert [len(chart) for chart in page.charts] == [2]
    for fact in ("9 steps", "fps not recorded", "step 8", "action 0 to 17", "elbow", "yellow 1, purple 161"):
        assert fact in page.text


def test_text_stays_text(tmp_path):
    steps = {"action": np.zeros((2, 1)), f"image{MARKUP}": np.zeros((2, 8, 8, 3), np.uint8)}
    data = episodes.dataset(tmp_path / f"{MARKUP}.hdf5", [steps], {"action": [MARKUP]}, task=f"$a$ \udcff\x1b{MARKUP}")
    for page in (Page(data), Page(data[0])):
        assert page.tags <= TAGS
        assert "$a$" not in page.source
        for text in (f"{MARKUP}.hdf5", f"image{MARKUP}", f"$a$ \\udcff\\x1b{MARKUP}"):
            assert text in page.text


@pytest.mark.filterwarnings("ignore::demoreel.DataWarning")
@pytest.mark.parametrize("part", ["video", "table"])
def test_a_broken_episode_shows_its_error_in_place(tmp_path, part):
    built = lerobot.Built(tmp_path / "data")
    if part == "video":
        built.video(1).write_bytes(b"not what it should be")
    else:
        built.set_column(1, "action", None)
    data = dr.open(built.root)
    assert Page(data).greys[:2] == pytest.approx(lerobot.grey([1, 5]).tolist(), abs=2.5)
    page, file = Page(data[2]), getattr(built, part)(1).name
    assert file in page.text
    if part == "video":
        assert file in Page(data).text
        assert page.charts and not page.frames
    else:
        assert len(page.frames) == 5


def test_size_and_reading_do_not_grow_with_the_dataset(tmp_path):
    toy_format.write(tmp_path / "data.toy", [20_000] + [1] * 20_000, task=np.arange(40_000).astype(str))
    data = dr.open(tmp_path / "data.toy")
    read = spy_on_reads(view_of(data).source.column("camera"))
    page = Page(data)
    assert len(read) == 10
    assert "and 19,991 more" in page.text
    assert max(len(page.source), len(Page(data[0]).source)) < 40_000
