"""The viewer's addresses. Those under /api serve the pages of this release, and may change with them.

No address names a file: episodes and fields are asked for by number.
"""

import json
import mimetypes
import struct
import threading
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from demoreel.errors import DataError
from demoreel.tools.stats.compute import action_histograms
from demoreel.tools.tree import tree
from demoreel.viewer.checking import BackgroundCheck
from demoreel.viewer.episode import (
    LONGEST_SIDE,
    Cameras,
    commonest_tasks,
    describe_bands,
    describe_curves,
    describe_episode,
    describe_left_out,
)
from demoreel.viewer.guard import Guard, with_safe_headers
from demoreel.viewer.model_input import describe_sample
from demoreel.viewer.overview import describe_dataset
from demoreel.viewer.state import ViewerState

_LONGEST_RUN = 64
_SERVER_HEADER = "Demoreel-Server"


class RenewingApplication:
    """Serves a dataset, and opens it again for the next page if a file that it lacked has been put back."""

    def __init__(self, state: ViewerState, guard: Guard) -> None:
        self._state, self._guard, self._name = state, guard, uuid.uuid4().hex
        self._app, self._lock = application(state, guard, self._name), threading.Lock()

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] in ("/api/dataset", "/api/episode"):
            with self._lock, suppress(DataError, OSError):  # if it does not open now, what did open is still shown
                self._renew()
        return self._app(environ, start_response)

    def _renew(self) -> None:
        if (state := self._state.renewed()) is self._state:
            return
        before, now = ((one.ids, one.data.lengths.tolist(), list(one.data.fields)) for one in (self._state, state))
        if now != before:  # open pages ask for episodes and fields by number
            self._name = uuid.uuid4().hex
        self._state, self._app = state, application(state, self._guard, self._name)


def application(state: ViewerState, guard: Guard, name: str) -> Flask:
    """`name` tells it from applications that have shown other data on this port."""
    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which a browser refuses to run
    app = Flask(__name__)
    _refuse_earlier_pages(app, name)  # first, since their token is the earlier viewer's too
    app.before_request(guard.admit)
    app.after_request(with_safe_headers)
    for explained in (HTTPException, DataError, OSError, ValueError, IndexError, MemoryError):
        app.register_error_handler(explained, _failure)

    @app.get("/")
    @app.get("/episode")
    def page() -> Response:
        return app.send_static_file("index.html")

    _add_dataset_routes(app, state)
    _add_episode_routes(app, state)
    return app


def _refuse_earlier_pages(app: Flask, name: str) -> None:
    """A page left open by an earlier viewer on this port would show this dataset's frames beside its own curves."""

    @app.before_request
    def compare() -> None:
        if request.headers.get(_SERVER_HEADER, "") not in ("", name):
            abort(409, "The viewer has been started again, and may show other data. Open the address that it printed.")

    @app.after_request
    def sign(response: Response) -> Response:
        response.headers[_SERVER_HEADER] = name
        return response


def _add_dataset_routes(app: Flask, state: ViewerState) -> None:
    checking = BackgroundCheck(state.data)

    @app.get("/api/dataset")
    def dataset() -> Response:
        return _answer(describe_dataset(state))

    @app.get("/api/findings")
    def findings() -> Response:
        return _answer(checking.findings(request.args.get("episode")))

    @app.get("/api/ranking")
    def ranking() -> Response:
        return _answer(checking.ranking(request.args.get("episode")))

    @app.get("/api/marks")
    def marks() -> Response:
        return _answer(state.marks.of(state.ids))

    @app.get("/api/tasks")
    def tasks() -> Response:
        return _answer(commonest_tasks(state))

    @app.get("/api/histograms")
    def histograms() -> Response:
        return _answer([asdict(found) for found in action_histograms(state.data)])

    @app.get("/api/tree")
    def structure() -> Response:
        found = tree(state.location, open_options=state.open_options, description=state.description)
        return _answer(asdict(found.root))


def _add_episode_routes(app: Flask, state: ViewerState) -> None:
    data, cameras = state.data, Cameras(state.data)

    def field_key() -> str:
        return list(data.fields)[_number("field", len(data.fields))]

    @app.get("/api/episode")
    def episode() -> Response:
        wanted = request.args["id"]
        return _answer(describe_left_out(state, wanted) or describe_episode(state, state.position_of(wanted)))

    @app.get("/api/episode/<int:position>/bands")
    def bands(position: int) -> Response:
        return _answer(describe_bands(data.select([position])))

    @app.get("/api/episode/<int:position>/curves")
    def curves(position: int) -> Response:
        return _answer(*describe_curves(data[position], field_key()))

    @app.get("/api/episode/<int:position>/frames")
    def frames(position: int) -> Response:
        start, count = _number("step", len(data[position])), _number("count", _LONGEST_RUN + 1)
        steps = range(start, min(start + count, len(data[position])))
        run = cameras.run(position, field_key(), steps, request.args.get("side", LONGEST_SIDE, type=int))
        return _answer({"legend": run.legend, "problems": run.problems}, run.jpegs)

    @app.get("/api/episode/<int:position>/thumbnail")
    def thumbnail(position: int) -> Response:
        return Response(cameras.thumbnail(position, field_key()), mimetype="image/jpeg")

    @app.get("/api/episode/<int:position>/sample")
    def sample(position: int) -> Response:
        step = _number("step", len(data[position]))
        return _answer(*describe_sample(data.select([position]), state.recipe, step))

    @app.get("/api/episode/<int:position>/mark")
    def mark(position: int) -> Response:
        return _answer(state.marks.get(data[position].id))

    @app.put("/api/episode/<int:position>/mark")
    def change_mark(position: int) -> Response:
        given = request.get_json()
        if not isinstance(given, dict) or not all(isinstance(given.get(key), dict) for key in ("change", "seen")):
            abort(400, "A mark is sent as a JSON object with the change, and the mark that the page has seen.")
        if (given.get("file"), given.get("id")) != (str(state.marks.path), data[position].id):
            abort(409, "The viewer now shows another dataset. Reload this page.")
        saved, is_changed = state.marks.change(data[position], given["change"], given["seen"])
        return _answer({"mark": saved, "isChanged": is_changed})


def _number(name: str, limit: int) -> int:
    number = request.args.get(name, -1, type=int)
    if not 0 <= number < limit:
        abort(400, f"{name} must be a whole number from 0 to {limit - 1:,}.")
    return number


def _answer(facts: Any, parts: Sequence[bytes] | None = None) -> Response:
    """Answer with JSON, or with `parts` as bytes: the size of a JSON header in four bytes, the header and the parts."""
    if parts is None:
        return Response(json.dumps(facts, allow_nan=False), mimetype="application/json")
    header = json.dumps({**facts, "sizes": list(map(len, parts))}, allow_nan=False).encode()
    return Response(b"".join([struct.pack("<I", len(header)), header, *parts]), mimetype="application/octet-stream")


def _failure(error: Exception) -> Response:
    text, status = str(error) or repr(error), 422
    if isinstance(error, HTTPException):
        text, status = error.description or "", error.code or status
    return Response(text.encode(errors="backslashreplace"), status, mimetype="text/plain")
