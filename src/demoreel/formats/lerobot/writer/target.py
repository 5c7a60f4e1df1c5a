"""LeRobot as a target of `convert`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from demoreel.dataset.field import Field
from demoreel.dataset.view import View
from demoreel.formats.lerobot.metadata import DatasetFiles, read_info
from demoreel.formats.lerobot.writer import names
from demoreel.formats.lerobot.writer.carrying import MODALITY
from demoreel.formats.lerobot.writer.features import Feature, feature_of, require_sound
from demoreel.formats.lerobot.writer.inherited import VECTORS
from demoreel.formats.lerobot.writer.layout import Layout
from demoreel.formats.lerobot.writer.output import LeRobotOutput
from demoreel.formats.writing.base import LeftOut, Mapped, Output
from demoreel.formats.writing.extras import LEROBOT_META, with_info
from demoreel.formats.writing.lacking import lacking_cameras, lacking_vectors
from demoreel.formats.writing.request import Request
from demoreel.storage.locations import as_path


class LeRobot:
    needs_fps = True
    options = ("codec", "quality", "keyframe_interval", "modality")
    opened_by = "meta/info.json"

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def own_files(self, request: Request, folder: Path, names: Sequence[str]) -> Collection[str]:
        files = DatasetFiles.of(read_info(folder))
        groups = (files.data, list(files.text_lists.values()), *files.videos.values())
        declared = {as_path(file.path) for group in groups for file in group}

        def is_own(name: str) -> bool:
            if folder / name in declared or LEROBOT_META.fullmatch(name):
                return True
            if name == MODALITY and request.options.modality:  # people write it by hand, so only if a new one is asked
                return True
            original = request.extras.content(name)
            return original is not None and original == with_info(name, (folder / name).read_bytes())

        return set(filter(is_own, names))

    def vectors(self, data: View) -> Mapping[str, str]:
        return VECTORS

    def needs_rgb(self, camera: Field) -> bool:
        channels = (*camera.shape, 1)[2]
        return camera.dtype == np.uint8 and (channels == 4 or (channels == 1 and not self._layout.knows_one_channel))

    def lacking(self, request: Request, fields: Sequence[Mapped]) -> Iterator[str]:
        yield from lacking_vectors(request, fields, VECTORS)
        features = (feature_of(request, self._layout, one.source, one.name) for one in fields if one.field.is_picture)
        pictures = [one.name for one in features if isinstance(one, Feature) and one.storage != "values"]
        yield from lacking_cameras(request, fields, pictures)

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
