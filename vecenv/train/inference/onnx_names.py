"""Names in an exported ONNX graph, where inputs, outputs and inner values share a namespace."""

from collections.abc import Collection, Sequence
from typing import Any

from vecenv.errors import InputError


def unique_names(keys: Sequence[str], reserved: Collection[str], prefix: str) -> list[str]:
    """A name for each key. It is the key itself, unless that is reserved or an earlier key's.

    Such a key gets `prefix` in front, as many times as it takes to make the name unique.
    """
    wanted = [_storable(key) for key in keys]
    taken = {*reserved, *wanted}
    names: list[str] = []
    for name in wanted:
        clashes = name in reserved or name in names
        names.append(_claim(name, prefix, taken) if clashes else name)
    return names


def _storable(key: str) -> str:
    """ONNX stores names as UTF-8, and runtimes pass them on as C strings."""
    return key.encode(errors="backslashreplace").decode().replace("\0", r"\x00")


def _claim(name: str, prefix: str, taken: set[str]) -> str:
    while name in taken:
        name = prefix + name
    taken.add(name)
    return name


def name_inputs_and_outputs(graph: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Give an onnxscript IR graph these names, and rename any inner value that has one of them.

    Torch calls a value after its operator or its weight, so an observation key such as "view" or
    "linear" may already be in use.
    """
    public = {*inputs, *outputs}
    inner = [*graph.initializers.values()]
    inner += [value for node in graph.all_nodes() for value in node.outputs]
    taken = public | {value.name for value in inner}
    for value in inner:
        if value.name in public:
            is_weight = graph.initializers.pop(value.name, None) is not None
            value.name = _claim(value.name, "_", taken)
            if is_weight:
                graph.register_initializer(value)
    for value, name in zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True):
        value.name = name


def require_valid(model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Refuse a ModelProto that a runtime would refuse or misread."""
    import onnx  # optional: `export` has checked that it is installed

    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"torch made an invalid ONNX graph of this network: {cause}") from error
    # The checker allows an output to be listed twice, and an input to have a weight's name.
    graph = model.graph
    public = [value.name for value in (*graph.input, *graph.output)]
    names = [*public, *(weight.name for weight in graph.initializer)]
    if public != [*inputs, *outputs] or len(set(names)) < len(names):
        raise InputError(f"the exported graph's inputs and outputs have wrong names: {public}")
