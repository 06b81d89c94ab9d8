"""Damage sample files at random and open them, with memory and time capped.

    python tests/support/fuzzing.py CASES [SEED]

prints how many cases of each sample gave a result, an error, or a fault, as JSON. It is a program
of its own so that a crash or a hang fails one test.
"""

import json
import logging
import random
import re
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from PIL import Image

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import ReadOptions, convert_scene, inspect_scene

MEMORY_BYTES = 2 << 30
CPU_SECONDS_PER_CASE = 5
TOKENS = [b"", b"0", b"-1", b"1e309", b"nan", b"9" * 12, b"9" * 40, b"{", b"}", b'"', b",", b";"]
TOKENS += [b"\n", b"\x00", b"\xff\xfe", b"[[[[", b"null", b"=", "²".encode(), b"1e-320", b"[]"]
WORDS = [b"\x00" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f", b"\x00\x00\x00\x01", b"\x0e\x00\x00\x00"]


class Hang(BaseException):
    """Not an ``Exception``, which the library would report as a damaged file."""


def samples(folder):
    """Yield the file to damage, the cube's file and the label file."""
    from support import formats

    cube, labels = formats.crop(rows=6, cols=8, bands=5)
    keys = {
        "map info": f"{{{formats.MAP_INFO}, rotation=0}}",
        "wavelength": formats.braces(range(400, 900, 100)),
        "bbl": formats.braces([1, 0, 1, 1, 1]),
        "data ignore value": 9,
        "reflectance scale factor": 10000,
        "data gain values": formats.braces([2] * 5),
        "class names": "{none, corn}",
    }
    scene = formats.write_envi(folder / "scene.img", cube, keys=keys)
    own = formats.write_envi(folder / "own.img", cube, "bil", keys=keys)
    yield own, own, None
    for path in (
        formats.write_v5(folder / "struct.mat", {"s": {"x": cube, "gt": labels, "n": ["a", "b"]}}),
        formats.write_v5(folder / "packed.mat", {"x": cube, "gt": labels}, do_compression=True),
        formats.write_v5(folder / "flat.mat", formats.flattened(cube, labels)),
        formats.write_npy(folder / "cube.npy", cube),
        formats.write_npz(folder / "cube.npz", {"x": cube, "y": labels}),
    ):
        yield path, path, None
    ring = [[500_010, 4_479_990], [500_130, 4_479_970], [500_050, 4_479_890], [500_010, 4_479_990]]
    feature = {"geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {"class": 1}}
    for name, text in {
        "pixels.csv": 'Survey\nrow,col,class,name\n0,1,3,"corn"\n2,5,7,oats\n5,7,3,corn\n',
        "map.csv": "x;y;crop\n500010,5;4479990,5;corn\n500.050,0;4.479.950,0;oats\n",
        "grid.txt": "\n".join(" ".join(map(str, row)) for row in labels),
        "regions.txt": "; ENVI Output of ROIs\n; File Dimension: 8 x 6\n; ROI name: corn\n"
        "; ROI npts: 2\n; ID X Y B1\n1 2 3 400\n2 8 6 410\n",
        "fields.json": json.dumps({"type": "Feature", **feature}),
    }.items():
        (folder / name).write_text(text)
        yield folder / name, scene, str(folder / name)
    Image.fromarray(labels).save(folder / "map.png")
    yield folder / "map.png", scene, str(folder / "map.png")


def damaged(raw, rng):
    data = bytearray(raw)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(data) + 1)
        words = list(re.finditer(rb"[\w.]+", bytes(data)))
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.choice((1, 8, len(data)))]
            case 1:
                data[at:at] = rng.choice(TOKENS) * rng.choice((1, 1, 3000))
            case 2 | 3 if words and raw.isascii():
                data[slice(*rng.choice(words).span())] = rng.choice(TOKENS)
            case 2 | 3:
                data[at // 4 * 4 : at // 4 * 4 + 4] = rng.choice(WORDS)
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return data


def outcome(source, labels, destination):
    options = ReadOptions(labels=labels)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_CASE)
    try:
        found = inspect_scene(source, options)
        json.dumps(found, allow_nan=False)
        if found["kind"] == "scene":
            convert_scene(source, destination, options, force=True)
    except InputError as error:
        return "fault: out of memory" if isinstance(error.__cause__, MemoryError) else "error"
    except (Exception, Hang) as error:
        return f"fault: {error!r}"
    return "result"


def main(cases, seed=0):
    def hang(*_):
        raise Hang

    logging.disable()
    signal.signal(signal.SIGPROF, hang)
    counts = {}
    with tempfile.TemporaryDirectory() as name:
        found = list(samples(Path(name)))
        taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (taken + MEMORY_BYTES,) * 2)
        warnings.simplefilter("ignore")
        for path, source, labels in found:
            # SciPy writes the date into a file's first bytes, which would change the cases.
            raw = re.sub(rb"(?s)^MATLAB 5.{108}", b"MATLAB 5".ljust(116), path.read_bytes())
            counts[path.name] = Counter()
            for case in range(seed, seed + cases):
                path.write_bytes(damaged(raw, random.Random(case)))
                result = outcome(source, labels, Path(name) / "out.h5")
                counts[path.name][result + f" (seed {case})" * result.startswith("fault")] += 1
        signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps(counts))


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    main(*map(int, sys.argv[1:]))
