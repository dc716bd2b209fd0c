"""Ways to damage a file, from blind ones to those that keep its container intact."""

import contextlib
import io
import json
import re
import zipfile

NUMBERS = [0, -1, 1, 2, 7, 9, 255, 2**31 - 1, 2**31, 2**32, 2**63 - 1, -(2**63), 2**64, 10**30]
WORDS = [
    *map(str, NUMBERS),
    *["", "null", "true", "nan", "inf", "1e999", "0.5", "1,5", "1.234", "[]", "{}", "[[1]]"],
    *["^", "$x", "*a", "&a", "<<", "'", '"', "\n", "\t", ";", ",", ":", "#", "é", "\0", "9" * 5000],
    *["n", "2*n", "n//0", "(", "'\\ud800'", '"\\ud800"', '"\\0"', "int8", "bool", "bf16", "same"],
]
VALUES = [*NUMBERS, None, True, 0.5, float("nan"), float("inf"), "", "x", [], {}, [[]], [None]]
_TOKEN = re.compile(rb"[\w.$^+-]+|\s+|.", re.DOTALL)


def in_bytes(rng, data):
    data, at = bytearray(data), rng.randrange(len(data) + 1)
    at = min(at, rng.randrange(256)) if rng.random() < 0.5 else at  # headers are short
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randint(1, 16)]
        case 2:
            data[at:at] = rng.randbytes(rng.randint(1, 8))
        case 3:
            data[at : at + 4] = (rng.choice(NUMBERS) % 2**32).to_bytes(4, "little")
        case _:
            data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def in_text(rng, data):
    tokens = _TOKEN.findall(data) or [b""]
    words = [index for index, token in enumerate(tokens) if token[:1].isalnum()] or [0]
    at, lines = rng.choice(words), data.splitlines(keepends=True) or [b""]
    match rng.randrange(8):
        case 0:
            lines[rng.randrange(len(lines))] = rng.choice([b"", rng.choice(lines)])
            return b"".join(lines)
        case 1:
            tokens[rng.randrange(len(tokens))] = rng.choice(WORDS).encode()
        case 2 | 3:
            tokens[at] = tokens[rng.choice(words)]
        case _:
            tokens[at] = rng.choice(WORDS).encode()
    return b"".join(tokens)


def in_tree(rng, tree):
    """JSON's values, with one replaced or removed."""
    if not isinstance(tree, dict | list) or not tree or rng.random() < 0.1:
        return rng.choice(VALUES)
    tree = tree.copy()
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if rng.random() < 0.1:
        del tree[key]
    else:
        tree[key] = in_tree(rng, tree[key])
    return tree


def in_onnx(rng, data):
    """One field of one message is changed, so that the file still parses."""
    import onnx

    model = onnx.load_from_string(data)
    messages, names = [model], ["", "x", "y", "Add", "Reshape", "Conv", "If", "axis", "shape"]
    for message in messages:
        for field, value in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                messages += value if field.is_repeated else [value]
            elif field.type == field.TYPE_STRING:
                names += value if field.is_repeated else [value]
    message, field, value = rng.choice([(m, *each) for m in messages for each in m.ListFields()])
    if field.type == field.TYPE_MESSAGE or rng.random() < 0.1:
        if field.is_repeated:
            del value[rng.randrange(len(value))]
        else:
            message.ClearField(field.name)
        return model.SerializeToString()
    if field.type == field.TYPE_BYTES:
        new = in_bytes(rng, value)
    else:
        new = rng.choice(names if field.type == field.TYPE_STRING else [*NUMBERS, 3, 4, -2, -9])
    with contextlib.suppress(ValueError):  # out of the field's range
        if field.is_repeated:
            at = rng.randrange(len(value))
            value[at : at + rng.randint(0, 1)] = [new]
        else:
            setattr(message, field.name, new)
    return model.SerializeToString()


def in_npy(rng, data):
    size = int.from_bytes(data[8:10], "little")
    header = in_text(rng, data[10 : 10 + size])
    return data[:8] + len(header).to_bytes(2, "little") + header + data[10 + size :]


def in_npz(rng, data):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        chosen = rng.choice(old.namelist())
        for name in old.namelist():
            new.writestr(name, in_npy(rng, old.read(name)) if name == chosen else old.read(name))
    return result.getvalue()


def in_safetensors(rng, data):
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    records = header.get("__metadata__")
    if records and rng.random() < 0.7:
        key = rng.choice(list(records))
        records[key] = json.dumps(in_tree(rng, json.loads(records[key])))
    elif rng.random() < 0.5:
        entry = header[rng.choice(list(header))]
        entry["dtype"] = rng.choice(["I32", "U32", "F32", "F64", "C64", "BOOL", "F8_E4M3"])
    else:
        header = in_tree(rng, header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + size :]
