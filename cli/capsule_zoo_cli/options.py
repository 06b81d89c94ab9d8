"""The options that several commands share, named as the library's arguments are."""

from inspect import Parameter
from pathlib import Path

from capsule_zoo import registry
from capsule_zoo_cli.declaring import in_panel, option, switch


def _component(kind: str, text: str) -> Parameter:
    return option(f"--{kind}", "NAME", text, autocompletion=lambda: registry.list_components(kind))


def set_option(text: str) -> Parameter:
    """Declare ``--set``, which reaches the command as the mapping ``options``."""
    return option("--set", "KEY=VALUE", f"{text}; repeatable.", list[str], name="options")


JSON = switch("--json", "Print the result as one JSON document.")
FORCE = switch("--force", "Replace earlier output of capsule-zoo; never another file.")
OUTPUT = (FORCE, JSON)
LEGEND = option("--legend", "FILE", "The classes' colours: a table, a .clr file or a QGIS style.")

DATA, DATA_DIR, *SPLITTING = in_panel(
    "Data and split",
    option(
        "--data",
        "PATH",
        "A file, folder, pattern or data set's name; or several scenes.",
        list[str],
    ),
    option("--data-dir", "DIR", "Where a named data set's files are or will go.", Path),
    option(
        "--split",
        "SPLIT",
        "`random:10%` (the default), `per-class:N`, `blocks:50%`, `fields:50%`, `all`, "
        "`mask:FILE`, `scenes:70%` or `scenes:test=NAME,NAME`.",
    ),
    option("--validation", "P%", "Keep this share of the training side to pick an epoch."),
    option("--buffer", "PIXELS", "The gap that a blocks or scenes split leaves.", int),
    switch("--inductive", "Fit preprocessing on training pixels alone."),
)
READING_CUBE = in_panel(
    "Reading a scene",
    option("--cube-key", "NAME", "The variable that is the cube."),
    option("--axes", "ORDER", "The cube's axes in the file, such as bands,rows,cols."),
    option("--drop-bands", "LIST", "Bands to leave out, from 1 or in nm: 1-4,103,1340-1445nm."),
)
_LABELS = "A label map, table of points or polygons; replaces the scene's."
ONE_LABEL_FILE, LABELS, *READING_LABELS = in_panel(
    "Reading a scene",
    option("--labels", "FILE", _LABELS),
    option("--labels", "FILE", f"{_LABELS} Or several, such as one for each scene.", list[str]),
    option("--labels-key", "NAME", "The variable, column or property that holds the classes."),
    option("--index-base", "0|1", "What a label table calls the first row and column.", int),
    option("--labels-crs", "CRS", "The labels' coordinate system, such as EPSG:4326, or 'scene'."),
)
MODEL, REFINER, *PARTS = in_panel(
    "Components",
    _component("model", "A name or YAML file; by default the usual one for the kind of data."),
    _component("refiner", "Refine a scene's map."),
    _component("frontend", "Swap the front end."),
    _component("routing", "Swap the routing."),
    _component("squash", "Swap the squash."),
    _component("decoder", "Swap the decoder."),
    _component("loss", "Swap the loss."),
    set_option("Any option, such as routing.iterations=5"),
    option("--config", "FILE", "A run's config.yaml; flags override it.", Path),
)
TRAINING = in_panel(
    "Training",
    option("--seed", "N", "Seeds the split and training.", int),
    option("--init", "RUN", "Fine-tune this run's model, or `pretrained` for --model's weights."),
    option("--epochs", "N", "Default: the model's.", int),
    option("--batch-size", "N", "Default: the model's.", int),
    option("--precision", "TYPE", "fp32, bf16 or fp16."),
    switch("--compile", "Train through torch.compile."),
    switch("--tensorboard", "Write TensorBoard logs."),
)
DEVICE, BACKEND, DEVICES = in_panel(
    "Machine",
    option("--device", "DEVICE", "auto (CUDA if present), cpu or cuda."),
    option("--backend", "NAME", "auto, reference, torch, native or triton."),
    option("--devices", "N", "Start N processes.", int),
)
