"""MindSpore uses MindIO TFT only on Ascend devices. So its source is read, and each use tried on keel.tft."""

import ast
import importlib.util
import inspect
from pathlib import Path

import keel.tft

# How many arguments keel.tft passes under MINDIO_FOR_MINDSPORE, as in docs/migrating.md.
CALLBACKS = {"save_ckpt": 4, "rename": 2, "exit": 1, "stop": 2, "clean": 3, "repair": 6, "rebuild_group": 3}

package = Path(importlib.util.find_spec("mindspore").origin).parent
calls, members, callbacks = set(), set(), {}
for file in "utils/utils.py", "train/model.py", "train/callback/_train_fault_tolerance.py":
    tree = ast.parse((package / file).read_text())
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name)) if name.startswith("tft_"):
                if name != "tft_register_config":  # MindSpore's own
                    keywords = {keyword.arg: None for keyword in node.keywords}
                    inspect.signature(getattr(keel.tft, name)).bind(*node.args, **keywords)
                    calls.add(name)
                if (kind := name.removeprefix("tft_register_").removesuffix("_handler")) in CALLBACKS:
                    callbacks[kind] = len(functions[node.args[0].id].args.args)
            case ast.Attribute(ast.Attribute(owner, enum), member) if ast.unparse(owner).endswith("tft"):
                members.add(getattr(keel.tft, enum)[member].name)
assert callbacks == CALLBACKS, callbacks
assert len(calls) > 20 and len(members) > 10, (calls, members)
print(len(calls), "functions,", len(members), "members")
