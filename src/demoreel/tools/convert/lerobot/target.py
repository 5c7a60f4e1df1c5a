"""LeRobot as a target of `convert`."""

from collections.abc import Mapping, Sequence

from demoreel.tools.convert.lerobot import names
from demoreel.tools.convert.lerobot.features import Feature, feature_of, require_sound
from demoreel.tools.convert.lerobot.layout import Layout
from demoreel.tools.convert.lerobot.output import LeRobotOutput
from demoreel.tools.convert.request import Request
from demoreel.tools.convert.target import LeftOut, Mapped, Output


class LeRobot:
    needs_fps = True
    options = ("codec", "quality", "keyframe_interval", "modality")
    entries = ("data/*.parquet", "meta/*.json", "meta/*.jsonl", "meta/*.parquet", "videos/*.mp4")
    opened_by = "meta/info.json"

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def default_names(self, request: Request) -> Mapping[str, str | LeftOut]:
        require_sound(request.options)
        return names.default_names(request)

    def place(self, request: Request, source: str, name: str) -> Mapped | LeftOut:
        names.require_allowed(request, source, name)
        feature = feature_of(request, self._layout, source, name)
        return feature.mapped if isinstance(feature, Feature) else feature

    def output(self, request: Request, fields: Sequence[Mapped]) -> Output:
        features = (feature_of(request, self._layout, field.source, field.name) for field in fields)
        return LeRobotOutput(request, self._layout, [one for one in features if isinstance(one, Feature)])
