"""Plant faults in copies of datasets, and print how many of the planted episodes `rank` puts among the worst.

    python benchmarks/rank_faults.py demo PATH PATH::SPLIT ... [--seeds 3] [--second-set] [--kinds units,lag] [--misses]

A trial plants one variant of one kind in k episodes, which is 1 to 3 and at most an eighth of the dataset. A planted
episode is found if it is among the worst k + 1. A variant that does not apply, or changes nothing, is not counted.
`--second-set` plants other variants with other seeds, and `--untouched` plants nothing and counts the suspects.
"""

import argparse
import gc
import warnings
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from PIL import Image
from scipy import ndimage

import demoreel as dr
from demoreel.dataset.field import format_dimensions
from demoreel.tools.demo.recording import demo_dataset

LONGEST_SIDE = 160  # frames are held in memory, so large ones are made smaller first


class NotApplicable(Exception):
    pass


@dataclass
class Planting:
    """One episode's fields, which a variant replaces, and what it may need to know of the rest."""

    fields: dict
    other: dict  # another episode
    data: "Copy"
    rng: np.random.Generator
    meta: dict = field(default_factory=dict)

    def __len__(self):
        return len(self.fields[self.data.action])

    def change(self, role, function):
        for key in self.data.keys(role):
            old = self.fields[key]
            new = function(old if role == "camera" else old.astype(float), key)
            self.fields[key] = (np.clip(new, 0, 255) if role == "camera" else new).astype(old.dtype)

    def change_dimensions(self, role, function, count=1):
        """Change some of the dimensions that move most, other than a gripper."""

        def change(values, key):
            moving = self.data.moving(key)
            if len(moving) < count:
                raise NotApplicable
            which = self.rng.choice(moving, count, replace=False)
            values[:, which] = function(values[:, which], self.data.std[key][which])
            return values

        self.change(role, change)

    def take(self, steps, role=None):
        steps = np.asarray(steps).round().astype(int).clip(0, len(self) - 1)
        for key in list(self.fields) if role is None else self.data.keys(role):
            if key != "task":
                self.fields[key] = self.fields[key][steps]

    def stretch(self, share):
        count = max(3, round(share * len(self)))
        start = self.rng.integers(1, max(2, len(self) - count))
        return slice(start, start + count)

    def noise(self, key, share):
        return self.rng.normal(size=self.fields[key].shape) * share * self.data.std[key]


class Copy:
    """A dataset's sound fields, in memory."""

    def __init__(self, data):
        broken = {one.field for one in dr.check(data).findings if one.severity == "error"}
        self.source, self.fps = data, data.fps
        self.action, self.state = data.roles.action[0], data.roles.state[0]
        cameras = [key for key, own in data.fields.items() if own.kind == "image" and key not in broken]
        self.cameras = [key for key in cameras if data[0][key][0].any()]
        numeric = [key for key, own in data.fields.items() if own.kind == "numeric" and 0 < own.nbytes <= 1024]
        # A slice of a field would keep the values that were planted over, and a clock would show every cut.
        numeric = [key for key in numeric if not key.startswith(("state.", "action.")) and key != "timestamp"]
        self.episodes = [
            {key: np.asarray(one[key][: len(one)]) for key in numeric}
            | {key: np.stack([shrink(frame) for frame in one[key]]) for key in self.cameras}
            | {"task": one.task}
            for one in data
        ]
        self.std = {key: np.concatenate([one[key] for one in self.episodes]).std(axis=0) for key in self.keys("both")}

    def keys(self, role):
        keys = {"action": [self.action], "state": [self.state], "both": [self.action, self.state]}
        if role == "camera" and not self.cameras:
            raise NotApplicable
        return self.cameras[:1] if role == "camera" else keys[role]

    def grippers(self, key):
        own = self.source.fields[key]
        parts = [one.part for one in own.dimensions] if own.dimensions else own.names or ()
        return [at for at, part in enumerate(parts) if "grip" in str(part)]

    def moving(self, key):
        std = self.std[key].copy()
        std[self.grippers(key)] = 0
        return np.flatnonzero(std > 0.2 * std.max())

    def dataset(self, episodes, metas):
        known = {key: own for key, own in self.source.fields.items() if key in episodes[0] and own.kind == "numeric"}
        data = dr.from_episodes(episodes, fps=self.fps).describe(
            action=self.action,
            state=[key for key in self.source.roles.state if key in known],
            names={key: own.names for key, own in known.items() if own.names and own.shape == (len(own.names),)},
            dimensions={key: format_dimensions(own.dimensions) for key, own in known.items() if own.dimensions},
        )
        return data.edit(set_meta=metas) if metas else data


def shrink(frame):
    image = Image.fromarray(frame.astype(np.uint8))
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return np.asarray(image)


def scale(role, factor):
    return lambda it: it.change(role, lambda values, key: values * factor)


def scale_one(role, factor):
    return lambda it: it.change_dimensions(role, lambda values, std: values * factor)


def offset(role, stds):
    return lambda it: it.change_dimensions(role, lambda values, std: values + stds * std)


def drift(role, stds):
    return lambda it: it.change_dimensions(role, lambda own, std: own + np.linspace(0, stds, len(own))[:, None] * std)


def noise(role, share):
    return lambda it: it.change(role, lambda values, key: values + it.noise(key, share))


def tremor(stds, period):
    def wave(values, std):
        return values + stds * std * np.sin(2 * np.pi * np.arange(len(values)) / period + 1)[:, None]

    return lambda it: it.change_dimensions("action", wave)


def spikes(role, stds, count):
    def plant(it):
        def add(values, std):
            values[it.rng.choice(np.arange(1, len(values) - 1), count, replace=False)] += stds * std
            return values

        it.change_dimensions(role, add)

    return plant


def clip(share):
    return lambda it: it.change(
        "action", lambda values, _: values.clip(*np.quantile(values, [share, 1 - share], axis=0))
    )


def overdrive(gain):
    def saturate(it, values, key):
        every = np.concatenate([one[key] for one in it.data.episodes])
        return ((values - every.mean(axis=0)) * gain + every.mean(axis=0)).clip(every.min(axis=0), every.max(axis=0))

    return lambda it: it.change("action", lambda values, key: saturate(it, values, key))


def hold(role, share):
    def plant(it):
        steps, held = np.arange(len(it)), slice(0, None) if share == 1 else it.stretch(share)
        steps[held] = held.start
        it.take(steps, role)

    return plant


def zero_stretch(share):
    def plant(it):
        keep = np.ones((len(it), 1))
        keep[it.stretch(share)] = 0
        it.change("action", lambda values, _: values * keep)

    return plant


def lag(role, seconds):
    def plant(it):
        steps = max(2, round(abs(seconds) * (it.data.fps or 20)))
        it.take(np.arange(len(it)) - np.sign(seconds) * steps, role)

    return plant


def borrow(role):
    def plant(it):
        for key in it.data.keys(role):
            it.fields[key] = it.other[key][np.linspace(0, len(it.other[key]) - 1, len(it)).round().astype(int)]

    return plant


def stuck_gripper(role, at):
    def plant(it):
        def stick(values, key):
            if grippers := it.data.grippers(key):
                values[:, grippers] = at(values[:, grippers])
            return values

        def moves(episode):
            return np.ptp(episode[it.data.action][:, it.data.grippers(it.data.action)], axis=0).any()

        if not moves(it.fields) or np.mean([moves(one) for one in it.data.episodes]) < 0.8:
            raise NotApplicable  # many episodes leave it alone anyway
        it.change(role, stick)

    return plant


def part(start, stop):
    return lambda it: it.take(np.arange(round(start * len(it)), max(2, round(stop * len(it)))))


def speed(factor):
    return lambda it: it.take(np.arange(0, len(it), factor))


def idle(share, at_start):
    return lambda it: it.take(np.arange(round((1 + share) * len(it))) - at_start * round(share * len(it)))


def copy(share, cut=0):
    def plant(it):
        it.fields.update(it.other)
        it.take(np.arange(round(cut * len(it)), len(it)))
        noise("both", share)(it)

    return plant


def frames(function):
    return lambda it: it.change("camera", lambda values, _: function(values))


def blur(share):
    return frames(lambda own: ndimage.gaussian_filter(own, (0, share * own.shape[1], share * own.shape[1], 0)))


def quarter_turn(own):
    if own.shape[1] != own.shape[2]:
        raise NotApplicable
    return np.rot90(own, axes=(1, 2))


def swap_cameras(it):
    if len(it.data.cameras) < 2:
        raise NotApplicable
    first, second = it.data.cameras[0], it.rng.choice(it.data.cameras[1:])
    it.fields[first], it.fields[second] = it.fields[second], it.fields[first]


def grain(levels):
    return lambda it: it.change("camera", lambda own, _: own + it.rng.normal(0, levels, own.shape[1:]))


def covered(own):
    own = own.copy()
    own[:, :, : own.shape[2] // 2] = 40
    return own


def pixelated(own):
    return own[:, np.arange(own.shape[1]) // 6 * 6][:, :, np.arange(own.shape[2]) // 6 * 6]


def swap_dimensions(role):
    return lambda it: it.change_dimensions(role, lambda values, _: values[:, ::-1], 2)


def backwards(role):
    return lambda it: it.take(np.arange(len(it))[::-1], role)


def shuffle(role):
    return lambda it: it.take(it.rng.permutation(len(it)), role)


def quantize(stds):
    def plant(it):
        step = np.maximum(stds * it.data.std[it.data.action], 1e-9)
        it.change("action", lambda values, _: (values / step).round() * step)

    return plant


# For each kind: two sets of variants. The detectors were tuned on both.
KINDS = {
    "failed": (
        {"success": lambda it: it.meta.update(success=False)},
        {"failed": lambda it: it.meta.update(failed=True)},
    ),
    "units": (
        {"action x57": scale("action", 57.3), "state /1000": scale("state", 1e-3), "both x57": scale("both", 57.3),
         "one state x100": scale_one("state", 100), "action x3": scale("action", 3)},
        {"action /57": scale("action", 1 / 57.3), "state x1000": scale("state", 1e3), "both /100": scale("both", 0.01),
         "one action x10": scale_one("action", 10), "state x2.54": scale("state", 2.54)},
    ),
    "offset": (
        {"state +3": offset("state", 3), "action -2": offset("action", -2), "state +1.5": offset("state", 1.5)},
        {"state -2": offset("state", -2), "action +4": offset("action", 4), "state drifts": drift("state", 3)},
    ),
    "shaky": (
        {"noise 0.3": noise("action", 0.3), "noise 1": noise("action", 1), "tremor": tremor(1, 3),
         "spikes": spikes("action", 6, 2)},
        {"noise 0.5": noise("action", 0.5), "both 0.25": noise("both", 0.25), "tremor": tremor(0.8, 4),
         "state spike": spikes("state", 5, 1), "coarse": quantize(1.5)},
    ),
    "saturated": ({"clip": clip(0.25), "gain 4": overdrive(4)}, {"clip": clip(0.35), "gain 8": overdrive(8)}),
    "empty": (
        {"zero": scale("action", 0), "held": hold("action", 1), "held 40%": hold("action", 0.4)},
        {"zero 30%": zero_stretch(0.3), "one zero": scale_one("action", 0), "both held 50%": hold("both", 0.5)},
    ),
    "unfollowed": (
        {"reversed": backwards("action"), "shuffled": shuffle("action"), "sign": scale_one("action", -1),
         "swapped": swap_dimensions("action"), "other state": borrow("state"), "state held": hold("state", 0.4)},
        {"other action": borrow("action"), "state reversed": backwards("state"), "state sign": scale_one("state", -1),
         "state swapped": swap_dimensions("state"), "state dead": hold("state", 1), "negated": scale("action", -1)},
    ),
    "lag": (
        {"state 0.2 s": lag("state", 0.2), "action 0.5 s": lag("action", 0.5)},
        {"state -0.3 s": lag("state", -0.3), "action -0.15 s": lag("action", -0.15)},
    ),
    "gripper": (
        {"action": stuck_gripper("action", lambda own: own[0]), "both": stuck_gripper("both", lambda own: own[0])},
        {"at its end": stuck_gripper("both", lambda own: own[-1]), "mean": stuck_gripper("both", np.mean)},
    ),
    "extent": (
        {"first 30%": part(0, 0.3), "last 40%": part(0.6, 1), "3x slower": speed(1 / 3), "idle end": idle(1, False)},
        {"first 40%": part(0, 0.4), "3x faster": speed(3), "idle start": idle(0.7, True), "backwards": backwards(None)},
    ),
    "duplicate": (
        {"exact": copy(0), "noise 0.01": copy(0.01), "cut": copy(0, 0.1), "noise 0.001": copy(0.001)},
        {"noise 0.02": copy(0.02), "noise 0.03": copy(0.03), "cut, noise": copy(0.005, 0.03)},
    ),
    "turned": (
        {"half": frames(lambda own: own[:, ::-1, ::-1]), "mirrored": frames(lambda own: own[:, :, ::-1])},
        {"upside down": frames(lambda own: own[:, ::-1]), "quarter": frames(quarter_turn)},
    ),
    "swapped": ({"cameras": swap_cameras}, {"cameras": swap_cameras}),
    "recoloured": (
        {"bgr": frames(lambda own: own[..., ::-1]), "tint": frames(lambda own: own * np.float32([1, 0.85, 0.65])),
         "inverted": frames(lambda own: 255 - own)},
        {"grey": frames(lambda own: own.mean(axis=3, keepdims=True).repeat(3, 3)),
         "gbr": frames(lambda own: own[..., [1, 2, 0]]), "no green": frames(lambda own: own * np.uint8([1, 0, 1]))},
    ),
    "blurred": (
        {"2%": blur(0.02), "1%": blur(0.01), "grain": grain(25)},
        {"4%": blur(0.04), "1.5%": blur(0.015), "pixelated": frames(pixelated)},
    ),
    "dark": (
        {"x0.2": frames(lambda own: own * np.float32(0.2)), "x0.5": frames(lambda own: own * np.float32(0.5))},
        {"x0.35": frames(lambda own: own * np.float32(0.35)), "x2": frames(lambda own: own * np.float32(2)),
         "half covered": frames(covered)},
    ),
    "other frames": (
        {"borrowed": borrow("camera"), "frozen": hold("camera", 1), "reversed": backwards("camera"),
         "frozen 60%": hold("camera", 0.6)},
        {"borrowed": borrow("camera"), "half a second late": lag("camera", 0.5), "shuffled": shuffle("camera")},
    ),
}  # fmt: skip


def trial(data, variant, rng):
    """Return whether each planted episode was found, and the ranking."""
    count = len(data.episodes)
    planted = int(rng.integers(1, min(3, max(1, count // 8)) + 1))
    chosen = rng.permutation(count)[: 2 * planted].tolist()
    episodes, metas = list(data.episodes), {}
    for at, other in zip(chosen[:planted], chosen[planted:], strict=True):
        it = Planting(dict(episodes[at]), episodes[other], data, rng)
        variant(it)
        if not it.meta and all(np.array_equal(it.fields[key], own) for key, own in episodes[at].items()):
            raise NotApplicable
        episodes[at] = it.fields
        metas |= {at: it.meta} if it.meta else {}
    gc.collect()  # the last trial's copy of every frame
    dataset = data.dataset(episodes, metas)
    ranking = dr.rank(dataset)
    worst = {episode.id for episode in ranking.episodes[: planted + 1]}
    found = {}
    for at, other in zip(chosen[:planted], chosen[planted:], strict=True):
        # Nothing tells which of two equal episodes is the copy.
        is_copy = np.array_equal(episodes[at][data.action], episodes[other][data.action]) and np.array_equal(
            episodes[at][data.state], episodes[other][data.state]
        )
        found[dataset[at].id] = dataset[at].id in worst or (is_copy and dataset[other].id in worst)
    return found, ranking


def describe_miss(name, ranking):
    place, own = next((at, one) for at, one in enumerate(ranking.episodes) if one.id == name)
    ahead = [f"{one.score:.1f} {one.reasons[0].code if one.reasons else ''}" for one in ranking.episodes[:3]]
    return f"place {place + 1}, score {own.score:.2f}; the worst: {', '.join(ahead)}"


def count_suspects(given, data, rng):
    """Print how many episodes of ten random selections of each size are suspects."""
    for size in (size for size in (5, 10, 20) if size < len(data)):
        chosen = (sorted(rng.permutation(len(data))[:size].tolist()) for _ in range(10))
        count = sum(size - len(dr.rank(data.select(own)).without_suspects()) for own in chosen)
        print(f"{given}: {count} of {10 * size} in selections of {size}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--second-set", action="store_true")
    parser.add_argument("--untouched", action="store_true")
    parser.add_argument("--kinds", type=lambda text: text.split(","), default=list(KINDS))
    parser.add_argument("--misses", action="store_true", help="print each planted episode that was not found")
    options = parser.parse_args()
    warnings.simplefilter("ignore", dr.DataWarning)
    for given in options.paths:
        path, _, split = given.partition("::")
        opened = dr.open(demo_dataset() if path == "demo" else path, split=split or None)
        if options.untouched:
            count_suspects(given, opened, np.random.default_rng(options.first_seed))
            continue
        data = Copy(opened)
        results = defaultdict(list)
        for kind in options.kinds:
            for number, (name, variant) in enumerate(KINDS[kind][options.second_set].items()):
                for seed in range(options.first_seed, options.first_seed + options.seeds):
                    rng = np.random.default_rng([options.second_set, list(KINDS).index(kind), number, seed])
                    try:
                        found, ranking = trial(data, variant, rng)
                    except NotApplicable:
                        continue
                    results[kind] += found.values()
                    for episode in [one for one, is_found in found.items() if options.misses and not is_found]:
                        print(f"  missed {kind}, {name}: {describe_miss(episode, ranking)}")
        every = [one for own in results.values() for one in own]
        print(f"{given}: {sum(every)} of {len(every)} ({np.mean(every):.0%})")
        print("  " + ", ".join(f"{kind} {sum(own)}/{len(own)}" for kind, own in results.items()), flush=True)


if __name__ == "__main__":
    main()
